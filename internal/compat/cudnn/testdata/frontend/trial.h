// One random case: its draws, its graph and its run.
#pragma once

#include "plan.h"
#include "shape.h"

struct Settings {
    bool vendor = false; // the library is NVIDIA's
    bool gpu = false;    // the CUDA runtime is NVIDIA's
    bool verbose = false;
    bool survey = false;
    std::string match; // a regular expression that a case's description must contain
    int (*attentionRuns)() = nullptr; // counts fused runs, if the library can tell
};

class Trial {
public:
    Trial(const Settings &settings, uint64_t seed, int sm) : settings(settings), sm(sm), state(seed) {}

    const Settings &settings;
    const int sm;
    Graph graph;
    std::string description;

    // since reports whether the frontend is the recent one, on at least this version of cuDNN.
    static bool since(int version) { return frontendVersion() >= 13500 && cudnnVersion() >= version; }

    uint64_t next();
    int64_t between(int64_t low, int64_t high) { return low + next() % (high - low + 1); }
    double real(double low, double high) { return low + (high - low) * std::ldexp(next() >> 11, -53); }
    bool chance(double probability) { return real(0, 1) < probability; }
    template <class T> T pick(std::initializer_list<T> choices) { return choices.begin()[next() % choices.size()]; }
    Shape shuffled(Shape list);

    // option draws a feature, and names it in the description if it is on.
    bool option(const std::string &name, double probability);
    void note(const std::string &words) { description += " " + words; }

    Tensor *tensor(const std::string &name, Type type, Role role, const Shape &dims, const Shape &strides = {});
    Tensor *input(const std::string &name, Type type, const Shape &dims, const Shape &strides, double low = -1, double high = 1);
    Tensor *scalar(const std::string &name, Role role, double value, size_t rank = 4, Type type = Type::F32);
    Tensor *integers(const std::string &name, Type type, const Shape &values, size_t rank = 4); // [n,1,1,…]
    Node &add(Node node) { return graph.nodes.emplace_back(std::move(node)); }

    // run fills in what each output got, and fails if anything else was written.
    void run();

    // compare fails unless each output got what its data expects.
    void compare();

private:
    uint64_t state;
};

// A family draws a graph, runs it and compares.
using Family = void(Trial &);
Family attentionForward, attentionBackward, nearAttention, convolution, matmul, pointwise, reduction, normalization, batchNormPieces, resample, movement, randomNumbers, rotary;
Family scaledMatmul, quantization, experts, expertsBackward, mxfp8Attention;

// requireBernoulli fails unless the values are 0 and 1, with a plausible share of ones.
void requireBernoulli(const std::vector<double> &values, double probability);
