// A Rust host that computes a dot product and a convolution over FFI, with no crate and no Lua API.
//
//   rustc --edition 2021 signal.rs $(pkg-config --libs-only-L gputile) && ./signal
use std::ffi::{c_char, c_int, c_void, CStr, CString};
use std::{marker::PhantomData, mem, ptr};

#[repr(C)]
struct Array {
    data: *mut c_void,
    device: *const c_char,
    dtype: *const c_char,
    shape: *const i64,
    strides: *const i64,
    ndim: i32,
    flags: u32,
}

#[repr(C)]
struct Value {
    kind: i32,
    integer: i64,
    number: f64,
    string: *const c_char,
    length: usize,
    array: Array,
    release: Option<extern "C" fn(*mut c_void)>,
    context: *mut c_void,
}

const INTEGER: i32 = 2;
const FLOAT: i32 = 3;
const ARRAY: i32 = 5;
const READ_ONLY: u32 = 1;

#[link(name = "gputile")]
extern "C" {
    fn gputile_open() -> *mut c_void;
    fn gputile_close(state: *mut c_void);
    fn gputile_error(state: *mut c_void) -> *const c_char;
    fn gputile_traceback(state: *mut c_void) -> *const c_char;
    fn gputile_run(state: *mut c_void, source: *const c_char, name: *const c_char) -> c_int;
    fn gputile_call(state: *mut c_void, name: *const c_char, arguments: *const Value, count: c_int, results: *mut Value,
        wanted: c_int) -> c_int;
}

fn nil() -> Value {
    unsafe { mem::zeroed() }
}

/// A slice and its shape. The script has it for one call alone, which is what makes the borrow safe.
#[repr(transparent)]
struct Argument<'a>(Value, PhantomData<&'a mut [f32]>);

impl<'a> Argument<'a> {
    fn new(data: *mut f32, length: usize, shape: &'a [i64], flags: u32) -> Self {
        assert_eq!(length as i64, shape.iter().product());
        let array = Array {
            data: data.cast(),
            device: b"cpu\0".as_ptr().cast(),
            dtype: b"f32\0".as_ptr().cast(),
            shape: shape.as_ptr(),
            strides: ptr::null(),
            ndim: shape.len() as i32,
            flags,
        };
        Argument(Value { kind: ARRAY, array, ..nil() }, PhantomData)
    }

    fn input(data: &'a [f32], shape: &'a [i64]) -> Self {
        Self::new(data.as_ptr() as *mut f32, data.len(), shape, READ_ONLY)
    }

    fn output(data: &'a mut [f32], shape: &'a [i64]) -> Self {
        Self::new(data.as_mut_ptr(), data.len(), shape, 0)
    }
}

/// A Lua state.
struct Script(*mut c_void);

fn text(text: &str) -> CString {
    CString::new(text).expect("no zero byte")
}

impl Script {
    fn new(source: &str) -> Result<Self, String> {
        let script = Script(unsafe { gputile_open() });
        assert!(!script.0.is_null(), "not enough memory");
        script.check(unsafe { gputile_run(script.0, text(source).as_ptr(), ptr::null()) })?;
        Ok(script)
    }

    fn check(&self, status: c_int) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        let lines = unsafe { [gputile_error(self.0), gputile_traceback(self.0)].map(|line| CStr::from_ptr(line)) };
        Err(lines.map(CStr::to_string_lossy).join("\n"))
    }

    /// Gives the function's result, if that is a number.
    fn call(&mut self, name: &str, arguments: &[Argument]) -> Result<Option<f64>, String> {
        let (mut result, values, count) = (nil(), arguments.as_ptr().cast(), arguments.len() as c_int);
        self.check(unsafe { gputile_call(self.0, text(name).as_ptr(), values, count, &mut result, 1) })?;
        Ok(matches!(result.kind, INTEGER | FLOAT).then_some(result.number))
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        unsafe { gputile_close(self.0) }
    }
}

const HEIGHT: usize = 40;
const WIDTH: usize = 50;
const SHAPE: &[i64] = &[HEIGHT as i64, WIDTH as i64];

const SCRIPT: &str = "
function energy(image)
  local x = image:to(gpu.device()):reshape(image.size)
  return gpu.dot(x, x)
end

function filter(image, weights, filtered)
  filtered:copy(gpu.conv2d(image:to(gpu.device()), weights:to(gpu.device()), { pad = 0 }))
end";

fn main() -> Result<(), String> {
    let image: Vec<f32> = (0..HEIGHT * WIDTH).map(|i| (i * 7 % 11) as f32).collect();
    let weights: Vec<f32> = (1..=9).map(|i| i as f32).collect();
    let mut filtered = vec![0.0; image.len()];

    let mut script = Script::new(SCRIPT)?;
    let energy = script.call("energy", &[Argument::input(&image, SHAPE)])?;
    script.call(
        "filter",
        &[Argument::input(&image, SHAPE), Argument::input(&weights, &[3, 3]), Argument::output(&mut filtered, SHAPE)],
    )?;

    assert_eq!(energy, Some(image.iter().map(|&x| f64::from(x * x)).sum()));
    for (i, &value) in filtered.iter().enumerate() {
        let term = |k: usize| {
            let (y, x) = ((i / WIDTH + k / 3).wrapping_sub(1), (i % WIDTH + k % 3).wrapping_sub(1));
            if y < HEIGHT && x < WIDTH { image[y * WIDTH + x] * weights[k] } else { 0.0 }
        };
        assert_eq!(value, (0..9).map(term).sum::<f32>());
    }
    println!("ok");
    Ok(())
}
