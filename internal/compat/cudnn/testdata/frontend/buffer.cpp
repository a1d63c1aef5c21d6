#include "buffer.h"

#include <cuda_runtime_api.h>

#include <cstring>

#include "plan.h"
#include "shape.h"

namespace {

constexpr int64_t guardBytes = 1024;

void require(cudaError_t status) {
    if (status != cudaSuccess) throw Failure{Verdict::Crashed, cudaGetErrorString(status)};
}

uint64_t floatBits(const Format &f, double value) {
    uint64_t sign = uint64_t(std::signbit(value)) << (f.bits - 1), magnitudes = (uint64_t(1) << (f.bits - 1)) - 1;
    if (std::isnan(value)) return magnitudes;
    if (std::isinf(value)) return sign | magnitudes >> f.fraction << f.fraction;
    int exponent = value == 0 ? f.minExponent : std::max(std::ilogb(value), f.minExponent);
    return sign | ((uint64_t(exponent - f.minExponent) << f.fraction) + uint64_t(std::ldexp(std::fabs(value), f.fraction - exponent)));
}

double floatValue(Type type, uint64_t bits) {
    const Format &f = formatOf(type);
    uint64_t one = uint64_t(1) << f.fraction, fraction = bits % one, biased = bits % (uint64_t(1) << (f.bits - 1)) / one;
    double value = std::ldexp(biased ? one + fraction : fraction, int(biased ? biased - 1 : 0) + f.minExponent - f.fraction);
    if (value > f.highest) value = fraction || type == Type::E4M3 ? NAN : INFINITY;
    return bits >> (f.bits - 1) ? -value : value;
}

} // namespace

Buffer::Buffer(int64_t bytes, int alignment, uint8_t fill)
    : start(guardBytes + alignment % 256), image(start + bytes + guardBytes, fill), writable(image.size()) {
    require(cudaMalloc(reinterpret_cast<void **>(&base), image.size()));
}

Buffer::~Buffer() { cudaFree(base); }

void Buffer::upload() { require(cudaMemcpy(base, image.data(), image.size(), cudaMemcpyHostToDevice)); }

void Buffer::allowWrites(int64_t offset, int64_t bytes) { std::memset(&writable[start + offset], 1, bytes); }

int64_t Buffer::download() {
    std::vector<uint8_t> before = image;
    require(cudaDeviceSynchronize());
    require(cudaMemcpy(image.data(), base, image.size(), cudaMemcpyDeviceToHost));
    for (size_t i = 0; i < image.size(); i++) {
        if (!writable[i] && image[i] != before[i]) return int64_t(i) - start;
    }
    return none;
}

int64_t bytesOf(const Tensor &t) {
    int64_t elements = 1;
    for (size_t axis = 0; axis < t.dims.size(); axis++) elements += (t.dims[axis] - 1) * t.strides[axis];
    if (t.offsets) elements = t.offsets->data.back().value * t.multiplier;
    return (elements * formatOf(t.type).bits + 7) / 8;
}

Shape addressesOf(const Tensor &t) {
    Shape list;
    forEach(t.dims, [&](const Shape &index) {
        int64_t address = std::inner_product(index.begin(), index.end(), t.strides.begin(), int64_t(0));
        auto inTiles = [](int64_t row, int64_t column, int64_t columns) { return (row / 128 * columns + column / 4 * 4) * 128 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4; };
        if (t.stacked) address = inTiles(index[3], (index[0] * t.dims[1] + index[1]) * t.dims[2] + index[2], t.dims[0] * t.dims[1] * t.dims[2]);
        if (t.swizzled) {
            size_t inner = t.strides.back() == 1 ? index.size() - 1 : index.size() - 2, outer = 2 * index.size() - 3 - inner;
            int64_t row = index[outer], column = index[inner];
            address += inTiles(row, column, t.dims[inner]) - row * t.strides[outer] - column;
        }
        if (t.offsets) address += int64_t(t.offsets->data[index[0]].value) * t.multiplier - index[0] * t.strides[0];
        list.push_back(t.offsets && index[2] >= t.lengths[index[0]] ? -1 : address);
    });
    return list;
}

void encode(Type type, double value, uint8_t *memory, int64_t element) {
    const Format &f = formatOf(type);
    if (type == Type::Bit) {
        memory[element / 8] = (memory[element / 8] & ~(1 << element % 8)) | (value != 0) << element % 8;
        return;
    }
    uint64_t bits = f.fraction ? floatBits(f, value) : uint64_t(int64_t(value));
    if (f.bits == 4) memory[element / 2] = (memory[element / 2] & 0xf0 >> element % 2 * 4) | (bits & 15) << element % 2 * 4;
    std::memcpy(memory + element * f.bits / 8, &bits, f.bits / 8);
}

double decode(Type type, const uint8_t *memory, int64_t element) {
    const Format &f = formatOf(type);
    if (type == Type::Bit) return memory[element / 8] >> element % 8 & 1;
    uint64_t bits = 0;
    std::memcpy(&bits, memory + element * f.bits / 8, f.bits / 8);
    if (f.bits == 4) bits = memory[element / 2] >> element % 2 * 4 & 15;
    if (f.fraction) return floatValue(type, bits);
    return f.lowest < 0 ? double(int64_t(bits << (64 - f.bits)) >> (64 - f.bits)) : double(bits);
}
