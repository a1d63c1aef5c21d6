#include "plan.h"

#include <cudnn_frontend.h>

// The attributes and operations that the old release lacks.
#define RECENT (CUDNN_FRONTEND_VERSION >= 13500)

namespace fe = cudnn_frontend;
namespace fg = cudnn_frontend::graph;

namespace {

using Value = std::shared_ptr<fg::Tensor_attributes>;

fe::DataType_t dataType(Type type) {
    using T = fe::DataType_t;
    static const T types[] = {
        T::FLOAT, T::HALF, T::BFLOAT16, T::FP8_E4M3, T::FP8_E5M2, T::INT64, T::INT32, T::INT8, T::UINT8, T::BOOLEAN, T::FP4_E2M1, T::FP8_E8M0,
#if RECENT
        T::INT4,
#endif
    };
    return types[int(type)];
}

// Each calls a.set_NAME if node n has an attribute of that name.
#define PORT(name) if (n.ports.count(#name)) { Value v = value(n.ports.at(#name)); a.set_##name(v); }
#define NUMBER(name) if (n.numbers.count(#name)) a.set_##name(float(n.numbers.at(#name)))
#define LIST(name) if (n.lists.count(#name)) a.set_##name(n.lists.at(#name))
#define ENUM(name, type) if (n.enums.count(#name)) a.set_##name(json(n.enums.at(#name)).get<fe::type>())

class Interpreter {
public:
    std::shared_ptr<fg::Graph> root = std::make_shared<fg::Graph>();

    void call(fg::Graph &g, const Node &n) {
        std::vector<Value> x;
        for (const Tensor *t : n.in) x.push_back(value(t));
        if (!(attention(g, n, x) || arithmetic(g, n, x) || normalization(g, n, x) || movement(g, n, x))) {
            throw Failure{Verdict::Declined, "this release has no " + n.op};
        }
    }

private:
    std::map<const Tensor *, Value> values;

    void describe(const Tensor &t, const Value &v) {
        values[&t] = v;
        v->set_name(t.name).set_data_type(dataType(t.type)).set_dim(t.dims);
        if (!t.strides.empty()) v->set_stride(t.strides);
        if (t.role != Role::Virtual) v->set_uid(t.uid);
        if (t.role == Role::Output) v->set_output(true);
        if (t.swizzled || t.stacked) v->set_reordering_type(fe::TensorReordering_t::F8_128x4);
        if (t.role == Role::ByValue) v->set_is_pass_by_value(true);
        if (t.offsets) v->set_ragged_offset(value(t.offsets));
#if RECENT
        if (t.multiplier != 1) v->set_ragged_offset_multiplier(t.multiplier);
        if (t.alignment != 16) v->set_alignment(t.alignment);
#endif
    }

    Value value(const Tensor *t) {
        if (!t) return nullptr;
        if (values.count(t)) return values[t];
        if (t->role != Role::Literal && t->role != Role::Constant) {
            describe(*t, root->tensor(fg::Tensor_attributes()));
            return values[t];
        }
        fg::Tensor_attributes scalar(float(t->data[0].value));
#if RECENT
        if (t->role == Role::Constant) scalar = fg::Tensor_attributes(float(t->data[0].value), fg::ScalarType::COMPILE_TIME_CONST);
#endif
        return values[t] = root->tensor(scalar.set_dim(t->dims).set_stride(t->strides));
    }

    bool results(const Node &n, const std::vector<Value> &out) {
        for (size_t i = 0; i < n.out.size(); i++) {
            if (n.out[i]) describe(*n.out[i], out.at(i));
        }
        return true;
    }
    template <size_t N> bool results(const Node &n, const std::array<Value, N> &out) { return results(n, std::vector<Value>(out.begin(), out.end())); }
    bool results(const Node &n, const Value &out) { return results(n, std::vector<Value>{out}); }

    Value port(const Node &n, const char *name) { return n.ports.count(name) ? value(n.ports.at(name)) : nullptr; }

    auto modifier(const std::vector<Node> &nodes) {
        return [this, &nodes](std::shared_ptr<fg::Graph> g, Value score) {
            values[nodes.front().in[0]] = score;
            for (const Node &n : nodes) call(*g, n);
            return values[nodes.back().out[0]];
        };
    }

    // What all four kinds of attention take.
    template <class A> A attentionAttributes(const Node &n) {
        A a;
        a.set_name(n.op);
        PORT(attn_scale) PORT(bias) PORT(seq_len_q) PORT(seq_len_kv)
        NUMBER(attn_scale); NUMBER(padding_mask); NUMBER(causal_mask); NUMBER(causal_mask_bottom_right);
        if (n.ports.count("seed")) a.set_dropout(float(n.numbers.at("dropout")), port(n, "seed"), port(n, "offset"));
#if RECENT
        PORT(sink_token)
        NUMBER(max_total_seq_len_q); NUMBER(max_total_seq_len_kv);
#endif
        return a;
    }

    template <class A> void band(const Node &n, A &a) {
        NUMBER(diagonal_band_left_bound); NUMBER(diagonal_band_right_bound);
        if (n.numbers.count("bottom_right")) a.set_diagonal_alignment(fe::DiagonalAlignment_t::BOTTOM_RIGHT);
    }

    fg::SDPA_attributes forwardAttributes(const Node &n) {
        auto a = attentionAttributes<fg::SDPA_attributes>(n);
        band(n, a);
        PORT(rng_dump) PORT(paged_attention_k_table) PORT(paged_attention_v_table)
        NUMBER(alibi_mask); NUMBER(paged_attention_max_seq_len_kv);
        if (n.ports.count("dropout_mask")) a.set_dropout(port(n, "dropout_mask"), port(n, "dropout_scale"));
        if (!n.scoreMod.empty()) a.set_score_mod(modifier(n.scoreMod));
#if RECENT
        a.set_generate_stats(n.out[1] != nullptr);
        PORT(logit_max) PORT(score_sum_exp) PORT(cu_seq_len_q) PORT(cu_seq_len_kv) PORT(block_mask)
        NUMBER(stats_use_log2);
        if (n.numbers.count("composite")) a.set_implementation(fe::AttentionImplementation_t::COMPOSITE);
#else
        a.set_is_inference(!n.out[1]);
#endif
        return a;
    }

    bool attention(fg::Graph &g, const Node &n, std::vector<Value> &x) {
        if (n.op == "sdpa") return results(n, g.sdpa(x[0], x[1], x[2], forwardAttributes(n)));
        if (n.op == "sdpa_fp8") {
#if RECENT
            auto a = forwardAttributes(n);
#else
            auto a = attentionAttributes<fg::SDPA_fp8_attributes>(n).set_is_inference(!n.out[1]);
#endif
            return results(n, g.sdpa_fp8(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], a));
        }
        if (n.op == "sdpa_backward") {
            auto a = attentionAttributes<fg::SDPA_backward_attributes>(n);
            band(n, a);
            PORT(dbias) PORT(rng_dump)
            NUMBER(alibi_mask); NUMBER(deterministic_algorithm); NUMBER(max_total_seq_len_q); NUMBER(max_total_seq_len_kv);
            if (n.ports.count("dropout_mask")) a.set_dropout(port(n, "dropout_mask"), port(n, "dropout_scale"), port(n, "dropout_scale_inv"));
            if (!n.scoreMod.empty()) a.set_score_mod(modifier(n.scoreMod));
            if (!n.scoreModBackward.empty()) a.set_score_mod_bprop(modifier(n.scoreModBackward));
#if RECENT
            PORT(dsink_token)
#endif
            return results(n, g.sdpa_backward(x[0], x[1], x[2], x[3], x[4], x[5], a));
        }
#if RECENT
        if (n.op == "sdpa_mxfp8") return results(n, g.sdpa_fp8(x[0], x[1], x[2], x[3], x[4], x[5], forwardAttributes(n)));
#endif
        if (n.op == "sdpa_fp8_backward" || n.op == "sdpa_mxfp8_backward") {
            auto a = attentionAttributes<fg::SDPA_fp8_backward_attributes>(n);
#if RECENT
            band(n, a);
            PORT(dsink_token)
            NUMBER(deterministic_algorithm);
            if (x.size() == 17) return results(n, g.sdpa_fp8_backward(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10], x[11], x[12], x[13], x[14], x[15], x[16], a));
#endif
            return results(n, g.sdpa_fp8_backward(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10], x[11], x[12], x[13], x[14], x[15], x[16], x[17], a));
        }
#if RECENT
        if (n.op == "rope") return results(n, g.rope(x[0], x[1], ropeAttributes<fg::RoPE_attributes>(n)));
        if (n.op == "rope_backward") return results(n, g.rope_backward(x[0], x[1], ropeAttributes<fg::RoPE_backward_attributes>(n)));
#endif
        return false;
    }

    template <class A> A ropeAttributes(const Node &n) {
        A a;
        NUMBER(output_scale); NUMBER(rope_dim);
        return a;
    }

    template <class A> A convAttributes(const Node &n) {
        A a;
        LIST(pre_padding); LIST(post_padding); LIST(stride); LIST(dilation);
        ENUM(convolution_mode, ConvolutionMode_t); ENUM(compute_data_type, DataType_t);
        return a;
    }

    bool arithmetic(fg::Graph &g, const Node &n, std::vector<Value> &x) {
        if (n.op == "conv_fprop") return results(n, g.conv_fprop(x[0], x[1], convAttributes<fg::Conv_fprop_attributes>(n)));
        if (n.op == "conv_dgrad") return results(n, g.conv_dgrad(x[0], x[1], convAttributes<fg::Conv_dgrad_attributes>(n)));
        if (n.op == "conv_wgrad") return results(n, g.conv_wgrad(x[0], x[1], convAttributes<fg::Conv_wgrad_attributes>(n)));
        if (n.op == "matmul") {
            fg::Matmul_attributes a;
            ENUM(compute_data_type, DataType_t);
            return results(n, g.matmul(x[0], x[1], a));
        }
        if (n.op == "pointwise") {
            fg::Pointwise_attributes a;
            ENUM(mode, PointwiseMode_t); ENUM(compute_data_type, DataType_t);
            NUMBER(axis); NUMBER(relu_lower_clip); NUMBER(relu_upper_clip); NUMBER(relu_lower_clip_slope);
#if RECENT
            NUMBER(swish_beta); NUMBER(elu_alpha); NUMBER(softplus_beta);
#endif
            return results(n, x.size() == 1 ? g.pointwise(x[0], a) : x.size() == 2 ? g.pointwise(x[0], x[1], a) : g.pointwise(x[0], x[1], x[2], a));
        }
        if (n.op == "reduction") {
            fg::Reduction_attributes a;
            ENUM(mode, ReductionMode_t);
#if RECENT
            NUMBER(is_deterministic);
#endif
            return results(n, g.reduction(x[0], a));
        }
#if RECENT
        if (n.op == "block_scale_dequantize") {
            const Shape &block = n.lists.at("block_size");
            return results(n, g.block_scale_dequantize(x[0], x[1], fg::Block_scale_dequantize_attributes().set_block_size(std::vector<int32_t>(block.begin(), block.end()))));
        }
        if (n.op == "block_scale_quantize") {
            fg::Block_scale_quantize_attributes a;
            NUMBER(block_size); NUMBER(axis);
            return results(n, g.block_scale_quantize(x[0], a));
        }
        if (n.op == "moe_grouped_matmul") {
            fg::Moe_grouped_matmul_attributes a;
            ENUM(mode, MoeGroupedMatmulMode_t); ENUM(compute_data_type, DataType_t); NUMBER(top_k);
            return results(n, g.moe_grouped_matmul(x[0], x[1], x[2], x[3], x[4], a));
        }
        if (n.op == "moe_grouped_matmul_bwd") return results(n, g.moe_grouped_matmul_bwd(x[0], x[1], x[2], fg::Moe_grouped_matmul_bwd_attributes()));
        if (n.op == "custom_reduction") {
            namespace reducers = fg::reduction_modifiers;
            auto a = fg::Custom_reduction_attributes().set_reduction_dims(n.lists.at("reduction_dims"));
            const std::string &reducer = n.enums.at("reducer");
            if (reducer == "sum") a = reducers::sum(a).set_identity_values({fg::Custom_reduction_identity(0.0f)});
            if (reducer == "max") a = reducers::max(a).set_identity_values({fg::Custom_reduction_identity(-INFINITY)});
            if (reducer == "argmax") a = reducers::argmax(a, fe::DataType_t::FLOAT);
            if (reducer == "argmin") a = reducers::argmin(a, fe::DataType_t::FLOAT, fe::DataType_t::INT32, reducers::Arg_nan_rule::XLA);
            return results(n, g.custom_reduction(x, a));
        }
#endif
        if (n.op == "rng") {
            fg::Rng_attributes a;
            ENUM(distribution, RngDistribution_t); NUMBER(bernoulli_probability);
            return results(n, g.rng(x[0], x[1], a));
        }
        return false;
    }

    template <class A> A normAttributes(const Node &n) {
        A a;
        PORT(epsilon)
        return a.set_forward_phase(n.out[1] ? fe::NormFwdPhase_t::TRAINING : fe::NormFwdPhase_t::INFERENCE);
    }

    template <class A> A withSavedStats(const Node &n) { return A().set_saved_mean_and_inv_variance(port(n, "mean"), port(n, "inv_variance")); }

    template <class A> A withRunningStats(const Node &n) {
        A a;
        Value mean = port(n, "running_mean"), variance = port(n, "running_variance"), momentum = port(n, "momentum");
        if (mean) a.set_previous_running_stats(mean, variance, momentum);
        return a;
    }

    bool normalization(fg::Graph &g, const Node &n, std::vector<Value> &x) {
        if (n.op == "layernorm") return results(n, g.layernorm(x[0], x[1], x[2], normAttributes<fg::Layernorm_attributes>(n)));
        if (n.op == "adalayernorm") return results(n, g.adalayernorm(x[0], x[1], x[2], normAttributes<fg::AdaLayernorm_attributes>(n)));
        if (n.op == "instancenorm") return results(n, g.instancenorm(x[0], x[1], x[2], normAttributes<fg::Instancenorm_attributes>(n)));
        if (n.op == "rmsnorm") {
            auto a = normAttributes<fg::Rmsnorm_attributes>(n);
            PORT(bias)
            return results(n, g.rmsnorm(x[0], x[1], a));
        }
        if (n.op == "batchnorm") {
            auto a = withRunningStats<fg::Batchnorm_attributes>(n);
            PORT(epsilon)
            return results(n, g.batchnorm(x[0], x[1], x[2], a));
        }
        if (n.op == "batchnorm_inference") return results(n, g.batchnorm_inference(x[0], x[1], x[2], x[3], x[4], {}));
        if (n.op == "layernorm_backward") return results(n, g.layernorm_backward(x[0], x[1], x[2], withSavedStats<fg::Layernorm_backward_attributes>(n)));
        if (n.op == "adalayernorm_backward") return results(n, g.adalayernorm_backward(x[0], x[1], x[2], withSavedStats<fg::AdaLayernorm_backward_attributes>(n)));
        if (n.op == "instancenorm_backward") return results(n, g.instancenorm_backward(x[0], x[1], x[2], withSavedStats<fg::Instancenorm_backward_attributes>(n)));
        if (n.op == "batchnorm_backward") return results(n, g.batchnorm_backward(x[0], x[1], x[2], withSavedStats<fg::Batchnorm_backward_attributes>(n)));
        if (n.op == "rmsnorm_backward") {
            return results(n, g.rmsnorm_backward(x[0], x[1], x[2], port(n, "inv_variance"), fg::Rmsnorm_backward_attributes().has_dbias(n.out[2])));
        }
        if (n.op == "genstats") return results(n, g.genstats(x[0], {}));
        if (n.op == "bn_finalize") return results(n, g.bn_finalize(x[0], x[1], x[2], x[3], x[4], x[5], withRunningStats<fg::BN_finalize_attributes>(n)));
        if (n.op == "dbn_weight") return results(n, g.dbn_weight(x[0], x[1], x[2], x[3], x[4], {}));
        return false;
    }

    static std::vector<cudnnFraction_t> fractions(const Node &n, const char *name) {
        std::vector<cudnnFraction_t> list;
        for (int64_t numerator : n.lists.at(name)) {
            int64_t denominator = n.numbers.at("denominator"), common = std::gcd(numerator, denominator);
            list.push_back({numerator / common, denominator / common});
        }
        return list;
    }

    bool movement(fg::Graph &g, const Node &n, std::vector<Value> &x) {
        if (n.op == "resample") {
            fg::Resample_attributes a;
            ENUM(resampling_mode, ResampleMode_t); ENUM(padding_mode, PaddingMode_t);
            a.set_window(fractions(n, "window")).set_stride(fractions(n, "stride"));
            a.set_pre_padding(fractions(n, "pre_padding")).set_post_padding(fractions(n, "post_padding"));
#if RECENT
            a.set_generate_index(n.out[1] != nullptr);
#else
            a.set_is_inference(!n.out[1]);
#endif
            return results(n, g.resample(x[0], a));
        }
        if (n.op == "reshape") {
            fg::Reshape_attributes a;
#if RECENT
            if (n.numbers.count("logical")) a.set_reshape_mode(fe::ReshapeMode_t::LOGICAL);
#endif
            return results(n, g.reshape(x[0], a));
        }
        if (n.op == "slice") {
            std::vector<std::pair<int64_t, int64_t>> ranges;
            for (size_t i = 0; i < n.lists.at("start").size(); i++) ranges.emplace_back(n.lists.at("start")[i], n.lists.at("limit")[i]);
            auto a = fg::Slice_attributes().set_slices(ranges);
#if RECENT
            LIST(strides);
#endif
            return results(n, g.slice(x[0], a));
        }
        if (n.op == "concatenate") {
            fg::Concatenate_attributes a;
            NUMBER(axis); NUMBER(in_place_index);
            return results(n, g.concatenate(x, a));
        }
#if RECENT
        if (n.op == "transpose") return results(n, g.transpose(x[0], fg::Transpose_attributes().set_permutation(n.lists.at("permutation"))));
#endif
        return false;
    }
};

void require(fe::error_t status, Verdict otherwise, const char *step) {
    if (status.is_bad()) throw Failure{otherwise, std::string(step) + ": " + status.get_message()};
}

cudnnHandle_t handle() {
    static cudnnHandle_t h;
    if (!h && cudnnCreate(&h) != CUDNN_STATUS_SUCCESS) throw Failure{Verdict::Crashed, "cudnnCreate failed"};
    return h;
}

} // namespace

Plan buildPlan(const Graph &graph, const PlanOptions &options) {
    Interpreter interpreter;
    std::shared_ptr<fg::Graph> g = interpreter.root;
    g->set_io_data_type(dataType(graph.io)).set_intermediate_data_type(fe::DataType_t::FLOAT).set_compute_data_type(fe::DataType_t::FLOAT);
    try {
        for (const Node &n : graph.nodes) interpreter.call(*g, n);
    } catch (const std::runtime_error &error) {
        throw Failure{Verdict::Declined, error.what()};
    }
    require(g->validate(), Verdict::Declined, "validate");
    require(g->build_operation_graph(handle()), Verdict::Refused, "build_operation_graph");
    std::vector<fe::HeurMode_t> modes{fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK};
    require(g->create_execution_plans({modes.begin() + options.fallback, modes.end()}), Verdict::Refused, "create_execution_plans");
    g->deselect_numeric_notes({fe::NumericalNote_t::WINOGRAD}); // the error bounds are those of direct sums
    require(g->check_support(handle()), Verdict::Refused, "check_support");
    bool built = false;
    if (options.engine) {
        fe::error_t status = g->build_plan_at_index(handle(), options.engine % g->get_execution_plan_count());
        built = status.is_good();
        if (status.get_message().find("Deselecting") == std::string::npos) require(status, Verdict::Refused, "build_plan_at_index");
    }
    if (!built) {
        require(g->build_plans(handle()), Verdict::Refused, "build_plans");
    }
    if (options.serialized) {
        std::vector<uint8_t> saved;
        require(g->serialize(saved), Verdict::Refused, "serialize");
        g = std::make_shared<fg::Graph>();
#if RECENT
        require(g->deserialize(handle(), saved, false, options.warmUp), Verdict::Refused, "deserialize");
#else
        require(g->deserialize(handle(), saved), Verdict::Refused, "deserialize");
#endif
    }
    return {g->get_workspace_size(), [g](auto &pointers, void *workspace) { require(g->execute(handle(), pointers, workspace), Verdict::Refused, "execute"); }};
}

int frontendVersion() { return CUDNN_FRONTEND_VERSION; }
int cudnnVersion() { return std::min<int>(CUDNN_VERSION, cudnnGetVersion()); }
