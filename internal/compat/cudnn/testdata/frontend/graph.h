// A plain description of the calls to make on a cudnn_frontend::graph::Graph, with the values to give and to expect.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "number.h"

using Shape = std::vector<int64_t>;

enum class Role {
    Virtual,
    Input,
    Output,
    ByValue,  // a scalar on the host, named in the variant pack
    Literal,  // a scalar that the frontend keeps and passes by value
    Constant, // a scalar that is compiled into the plan
};

struct Tensor {
    int64_t uid;
    std::string name;
    Type type;
    Role role;
    Shape dims, strides;      // the frontend infers strides that are left out
    std::vector<Number> data; // in row-major order; for an output, what is expected
    std::vector<double> got;  // an output after the run, in row-major order
    int alignment = 16;
    bool swizzled = false; // block scales in tiles of 128×4, whose rows have stride 1
    bool stacked = false;  // instead, scales [b,h,blocks,d] that are swizzled as one matrix of d rows, whatever the strides say

    // Sample b of a ragged tensor starts at element offsets[b]·multiplier, and has lengths[b] rows.
    Tensor *offsets = nullptr;
    int64_t multiplier = 1;
    Shape lengths;
};

// Node is one call. op names the Graph's method, and the maps hold its attributes.
struct Node {
    std::string op;
    std::vector<Tensor *> in, out; // the arguments and results; null where absent
    std::map<std::string, Tensor *> ports = {};
    std::map<std::string, double> numbers = {};
    std::map<std::string, Shape> lists = {};
    std::map<std::string, std::string> enums = {};
    // A score modifier's first argument is the score, and its last result the new score.
    std::vector<Node> scoreMod = {}, scoreModBackward = {};
};

struct Graph {
    std::deque<Tensor> tensors;
    std::vector<Node> nodes;
    Type io = Type::F32;
};
