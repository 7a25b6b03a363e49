# Builds the stand-in driver, NVRTC and NCCL under build/standin. Run from the project's root, as tests/standin/run does.

OUT := build/standin
FLAGS := -std=c++17 -O2 -Wall -Wextra -fPIC -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off \
  -fno-omit-frame-pointer -fno-semantic-interposition -march=native -Isrc
HEADERS := $(wildcard tests/standin/*.h) src/emit/prelude/types.cuh tests/standin/standin.mk
DRIVER := block copies driver matrices memory numbers report shared streams textures

$(OUT)/launch: tests/standin/launch.c src/cuda/driver.h $(OUT)/libcuda.so.1 $(OUT)/libnvrtc.so $(OUT)/libnccl.so.2
	$(CC) -std=c11 -Wall -Wextra -Isrc -o $@ $< -L$(OUT) -l:libcuda.so.1 -lnvrtc

$(OUT)/libcuda.so.1: $(DRIVER:%=$(OUT)/%.o)
	$(CXX) -shared -Wl,-soname,$(@F),-Bsymbolic,-z,nodelete -o $@ $^ -pthread -ldl

# Its name is not the real one's, so that only GPUTILE_NVRTC finds it. Its date is in the key of each cached kernel.
$(OUT)/libnvrtc.so: $(OUT)/nvrtc.o
	$(CXX) -shared -o $@ $^ -ldl

$(OUT)/libnccl.so.2: $(OUT)/nccl.o $(OUT)/libcuda.so.1
	$(CXX) -shared -o $@ $< -L$(OUT) -l:libcuda.so.1

$(OUT)/%.o: tests/standin/%.cpp $(HEADERS)
	$(CXX) $(FLAGS) -c -o $@ $<

.DELETE_ON_ERROR:
