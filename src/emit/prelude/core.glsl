// What a shader asks of the device, the dtypes, and memory.

#pragma use_vulkan_memory_model
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_atomic_float : require
#extension GL_EXT_shader_atomic_int64 : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_EXT_shader_subgroup_extended_types_int64 : require
#extension GL_EXT_shared_memory_block : require
#extension GL_GOOGLE_cpp_style_line_directive : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_shuffle : require
#if F16_PRODUCTS || BF16_PRODUCTS
#extension GL_KHR_cooperative_matrix : require
#endif
#if BF16_PRODUCTS
#extension GL_EXT_bfloat16 : require
#endif

layout(local_size_x = THREADS) in;

#define UNROLL [[unroll]]
#define copy(to, from) to = from
// Both sides are computed first, so that nothing branches.
#define choose(first, x, y) mix(y, x, first)

#define i8 int
#define i16 int
#define i32 int
#define i64 int64_t
#define u8 uint
#define u16 uint
#define u32 uint
#define u64 uint64_t
#define f16 uint
#define bf16 uint
#define f8e4m3 uint
#define f8e5m2 uint
#define f32 float
#if HAS_F64
#define f64 double
#else
#define f64 uint64_t
#endif

// Vulkan does not say which invocations make up a subgroup, so threads are numbered by their places in those.
i32 thread_id() { return i32(gl_SubgroupID * LANES + gl_SubgroupInvocationID) & (THREADS - 1); }
u32 block_id() { return gl_WorkGroupID.y * ROW_OF_BLOCKS + gl_WorkGroupID.x; }
// Launches have two axes at most, and no driver knows that.
u32 unknown_zero() { return gl_WorkGroupID.z; }

#define BOTH_WAYS (gl_SemanticsAcquireRelease | gl_SemanticsMakeAvailable | gl_SemanticsMakeVisible)
void sync_block() {
  controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer | gl_StorageSemanticsShared,
                 BOTH_WAYS);
}
void sync_shared() { controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsShared, BOTH_WAYS); }
void sync_warp() { controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, 0, 0); }
void fence_device() { memoryBarrier(gl_ScopeQueueFamily, gl_StorageSemanticsBuffer, BOTH_WAYS); }

// So many bytes at an address: of an array that nothing in the launch changes, and of any other.
#define AT_ADDRESS(bytes) layout(buffer_reference, std430, buffer_reference_align = bytes)
#define GLOBAL(bytes, T) \
  AT_ADDRESS(bytes) restrict readonly buffer Fixed##bytes { T at; }; \
  AT_ADDRESS(bytes) nonprivate buffer Bytes##bytes { T at; };
GLOBAL(1, uint8_t)
GLOBAL(2, uint16_t)
GLOBAL(4, u32)
GLOBAL(8, uvec2)
GLOBAL(16, uvec4)

// So many of 16 bytes, and zeros for the rest: all or none, or any number. An allocation ends on a whole vector.
uvec4 read_all(u64 at, i32 bytes) { return bytes > 0 ? Fixed16(at).at : uvec4(0); }
uvec4 read_first(u64 at, i32 bytes) {
  ivec4 halves = 4 * clamp(bytes - ivec4(0, 4, 8, 12), 0, 4);
  return read_all(at, bytes) & ~(uvec4(~0u) << halves << halves);
}

// These all lie over the same bytes.
#if SHARED_BYTES
shared Shared1 { uint8_t shared1[SHARED_BYTES]; };
shared Shared2 { uint16_t shared2[SHARED_BYTES / 2]; };
shared Shared4 { u32 shared4[SHARED_BYTES / 4]; };
shared Shared8 { uvec2 shared8[SHARED_BYTES / 8]; };
shared Shared16 { uvec4 shared16[SHARED_BYTES / 16]; };
#endif
