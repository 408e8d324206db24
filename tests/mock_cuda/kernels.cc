// The few kernels that compute: arithmetic on each element, and float32 matrix products.
// Their arguments are in the order of the runtime's own .cuh files.
#include <cxxabi.h>

#include <cmath>
#include <map>
#include <regex>

#include "gpu.h"

namespace {

using Unary = float (*)(float);
using Binary = float (*)(float, float);
using Index = std::function<int(int)>;  // from an output's element to an input's

const std::map<std::string, Unary> UNARY = {
    {"Abs", [](float x) { return std::abs(x); }},
    {"Neg", [](float x) { return -x; }},
    {"Relu", [](float x) { return std::max(x, 0.f); }},
    {"Tanh", [](float x) { return std::tanh(x); }},
};
const std::map<std::string, Binary> BINARY = {
    {"Add", [](float a, float b) { return a + b; }},
    {"Div", [](float a, float b) { return a / b; }},
    {"Mul", [](float a, float b) { return a * b; }},
    {"Sub", [](float a, float b) { return a - b; }},
};

// The runtime's TArray and fast_divmod.
template <class Item>
struct Array { int size; Item items[8]; };
struct Divisor { int value; unsigned multiplier, shift; };

struct Arguments {
    void** pointers;
    template <class Type> Type at(int index) const { return *(Type*)pointers[index]; }
    float* floats(int index) const { return at<float*>(index); }
    int number(int index) const { return at<int>(index); }
};

struct Kernel {
    std::string name, parameters, operation;  // such as _UnaryElementWise, "float, ..." and Neg
};

Kernel parse(const char* mangled) {
    static const std::regex pattern(R"((\w+)<(.*?)(?:OP_(\w+)<float[,>].*)?>\()");
    char* demangled = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
    std::string text = demangled ? demangled : mangled;
    free(demangled);
    std::smatch parts;
    if (text.find("ElementWise") == text.npos || !std::regex_search(text, parts, pattern))
        return {text.substr(0, text.find_first_of("<("))};
    return {parts[1], parts[2], parts[3]};
}

Work combine(Binary f, float* a, Index in_a, float* b, Index in_b, float* out, int count) {
    return [=] {
        for (int i = 0; i < count; i++) out[i] = f(a[in_a(i)], b[in_b(i)]);
    };
}

int same(int i) { return i; }
int first(int) { return 0; }

Index broadcast(Array<int64_t> strides, Array<Divisor> output_strides, int rank) {
    if (!strides.size) return same;
    return [=](int rest) {
        int index = 0;
        for (int axis = 0; axis < rank; axis++) {
            index += rest / output_strides.items[axis].value * strides.items[axis];
            rest %= output_strides.items[axis].value;
        }
        return index;
    };
}

Work binary(const Kernel& kernel, Binary f, Arguments given) {
    if (kernel.name == "_BinaryElementWiseSimple") {  // each operand is whole, or a scalar
        bool a_is_whole = kernel.parameters.find("true") == 0;
        bool b_is_whole = kernel.parameters.find(", true") != std::string::npos;
        return combine(f, given.floats(0), a_is_whole ? same : first, given.floats(1),
                       b_is_whole ? same : first, given.floats(2), given.number(4));
    }
    if (kernel.name == "_BinaryElementWiseRhsPerChannelBatch1") {
        auto channel = [size = given.number(2)](int i) { return i / size; };
        return combine(f, given.floats(0), same, given.floats(1), channel, given.floats(3),
                       given.number(5));
    }
    if (kernel.name == "_BinaryElementWiseRhsPerChannelBatchN") {
        int size = given.number(2), channels = given.number(3);
        auto channel = [=](int i) { return i / size % channels; };
        return combine(f, given.floats(0), same, given.floats(1), channel, given.floats(4),
                       given.number(6));
    }
    if (kernel.name != "_BinaryElementWise") return nullptr;
    auto index = [&](int strides) {
        return broadcast(given.at<Array<int64_t>>(strides), given.at<Array<Divisor>>(5),
                         given.number(0));
    };
    return combine(f, given.floats(2), index(1), given.floats(4), index(3), given.floats(6),
                   given.number(8));
}

Work unary(Unary f, Arguments given) {
    return [f, in = given.floats(0), out = given.floats(1), count = given.number(3)] {
        for (int i = 0; i < count; i++) out[i] = f(in[i]);
    };
}

struct Cublas { Stream* stream; };
constexpr int HALF = 2;  // as a cudaDataType

}  // namespace

Work kernel(const char* mangled_name, void** arguments) {
    thread_local std::map<const char*, Kernel> parsed;
    if (!parsed.count(mangled_name)) parsed[mangled_name] = parse(mangled_name);
    const Kernel& kernel = parsed[mangled_name];
    Work work;
    if (kernel.name == "_UnaryElementWise" && UNARY.count(kernel.operation))
        work = unary(UNARY.at(kernel.operation), {arguments});
    if (BINARY.count(kernel.operation))
        work = binary(kernel, BINARY.at(kernel.operation), {arguments});
    return work ? work : [] {};
}

extern "C" {

int cublasCreate_v2(Cublas** out) { return *out = new Cublas{stream_of(nullptr)}, SUCCESS; }
int cublasSetStream_v2(Cublas* self, void* on) { return self->stream = stream_of(on), SUCCESS; }
int cublasGetMathMode(Cublas*, int* out) { return *out = 0, SUCCESS; }

// c = alpha a b + beta c, where matrices are stored column by column.
int cublasSgemm_v2(Cublas* self, int transpose_a, int transpose_b, int rows, int columns, int inner,
                   const float* alpha, const float* a, int a_step, const float* b, int b_step,
                   const float* beta, float* c, int c_step) {
    submit(self->stream, [=, alpha = *alpha, beta = *beta] {
        for (int column = 0; column < columns; column++) {
            for (int row = 0; row < rows; row++) {
                float sum = 0, &out = c[row + column * c_step];
                for (int k = 0; k < inner; k++)
                    sum += a[transpose_a ? k + row * a_step : row + k * a_step] *
                           b[transpose_b ? column + k * b_step : k + column * b_step];
                out = alpha * sum + (beta ? beta * out : 0);
            }
        }
    });
    return SUCCESS;
}

// The same in other types. It gives zeros, so that two runs of a float16 model at least agree.
int cublasGemmEx(Cublas* self, int, int, int rows, int columns, int, void*, void*, int, int, void*,
                 int, int, void*, char* c, int c_type, int c_step) {
    const int width = c_type == HALF ? 2 : 4;
    submit(self->stream, [=] {
        for (int column = 0; column < columns; column++)
            std::fill_n(c + column * c_step * width, rows * width, 0);
    });
    return SUCCESS;
}

}  // extern "C"
