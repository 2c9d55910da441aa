// Declares NVRTC's built-ins for g++. runtime.cpp implements the `emulator_` functions.

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes)
#define __launch_bounds__(...)
#define asm(...)

// These macros turn `extern __shared__ unsigned char shared_memory[];` into a function declaration.
#define __shared__ __attribute__((const))
#define shared_memory (*emulator_get_shared_memory())

struct EmulatorIndex {
    unsigned x;
};

__attribute__((const)) EmulatorIndex emulator_get_thread_index(), emulator_get_block_index(),
    emulator_get_grid_size();

#define threadIdx emulator_get_thread_index()
#define blockIdx emulator_get_block_index()
#define gridDim emulator_get_grid_size()

void __syncthreads();
void __syncwarp();
void __threadfence();
double __shfl_xor_sync(unsigned lanes, double value, int distance);
unsigned long long atomicAdd(unsigned long long* address, unsigned long long value);
int atomicExch(int* address, int value);
void emulator_check_read_only(const void* address);

extern "C" {
double fabs(double), sqrt(double), cbrt(double), exp(double), log(double), log1p(double);
double tanh(double), ceil(double), pow(double, double), fmin(double, double), fmax(double, double);
double sin(double), cos(double), atan(double), expm1(double), erf(double);
double fma(double, double, double), copysign(double, double), nextafter(double, double);
void* memcpy(void*, const void*, decltype(sizeof 0));
}

template <class T>
inline T __ldg(const T* address) {
    emulator_check_read_only(address);
    return *address;
}

inline double __dadd_rn(double a, double b) { return a + b; }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return static_cast<unsigned __int128>(a) * b >> 64;
}

// Encodes kernel parameters as NumPy type codes and pointer markers. Structs are arrays of words.
template <class T>
constexpr char emulator_type_code = __is_class(T) ? 'L' : '?';
template <class T>
constexpr char emulator_type_code<const T> = emulator_type_code<T>;
template <class T>
constexpr char emulator_type_code<T*> = emulator_type_code<T>;
template <>
constexpr char emulator_type_code<double> = 'd';
template <>
constexpr char emulator_type_code<float> = 'f';
template <>
constexpr char emulator_type_code<long long> = 'l';
template <>
constexpr char emulator_type_code<unsigned long long> = 'L';

template <class T>
constexpr char emulator_pointer_marker = ' ';
template <class T>
constexpr char emulator_pointer_marker<T*> = '*';

template <class... Args>
const char* emulator_get_signature(void (*)(Args...)) {
    static constexpr char encoded[] = {emulator_type_code<Args>...,
                                       emulator_pointer_marker<Args>..., 0};
    return encoded;
}

// Braced initialization evaluates its arguments in order, unlike a function call.
struct EmulatorCall {
    template <class... Args>
    EmulatorCall(void (*kernel)(Args...), Args... args) {
        kernel(args...);
    }
};

template <class... Args>
void emulator_call(void (*kernel)(Args...), const unsigned long long* words) {
    EmulatorCall{kernel, __builtin_bit_cast(Args, *words++)...};
}

#define EMULATOR_KERNEL(name)                                                       \
    extern "C" const char* get_signature() { return emulator_get_signature(name); } \
    extern "C" int get_block_size() { return BLOCK_SIZE; }                          \
    extern "C" void invoke_kernel(const unsigned long long* words) { emulator_call(name, words); }
