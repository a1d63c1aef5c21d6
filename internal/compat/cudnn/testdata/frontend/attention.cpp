// Draws attention graphs, forward and backward.
#include "attention.h"

#include <algorithm>

namespace {

std::string number(double value) { return std::to_string(int64_t(value)); }

// Drawing builds an Attention together with the node that asks the frontend for it.
struct Drawing {
    Trial &t;
    const bool backward, mx;
    Attention a;
    Node node;
    bool fp8, blocks, padded, raggedQ = false, raggedKV = false, paged = false, raggedStats = false, multipliers = false;
    Type offsetType = Type::I32;
    Shape queryStarts, keyStarts; // in tokens, for ragged tensors

    Drawing(Trial &t, bool backward, bool mx = false) : t(t), backward(backward), mx(mx) {
        fp8 = mx || (t.sm >= 90 && t.chance(0.12));
        a.type = t.graph.io = fp8 ? t.pick({Type::E4M3, Type::E4M3, Type::E5M2}) : t.chance(0.05) ? Type::F32 : t.pick({Type::F16, Type::BF16});
        t.note(formatOf(a.type).name);
        node.op = std::string("sdpa") + (mx ? "_mxfp8" : fp8 ? "_fp8" : "") + (backward ? "_backward" : "");
        blocks = !backward && unifiable() && t.since(92600) && t.option("block-mask", 0.03);
        drawOperands();
        if (blocks) {
            Shape dims{a.batch, a.heads, (a.queries + a.tile - 1) / a.tile, 1};
            a.blockMask = node.ports["block_mask"] = t.input("block_mask", Type::U8, dims, {}, 0, 255);
        }
        drawScale();
        // For a backward pass up to 9.15 the recent frontend adds a padding mask, and then rejects score modifiers.
        bool addsPadding = backward && t.since(0) && !t.since(91501);
        if (!fp8 && !padded && !addsPadding && t.chance(0.15)) drawScoreMod();
        else drawBand();
        bool alignedToTheEnd = a.bottomRight && a.right; // which the frontend allows with no bias, ALiBi or dropout
        if (!fp8 && !alignedToTheEnd && t.chance(0.4)) drawBias();
        if (!fp8 && !alignedToTheEnd && a.right == 0 && t.option("alibi", 0.3)) node.numbers["alibi_mask"] = a.alibi = true;
        if (t.since(91300) && a.queries > 1 && t.option("sink", 0.15)) a.sink = node.ports["sink_token"] = t.input("sink", Type::F32, {1, a.heads, 1, 1}, {}, -2, 4);
        if (!alignedToTheEnd && !paged && !mx && t.chance(0.2)) drawDropout();
    }

    // Some options belong to the backend's own attention operation, which the frontend uses for half types.
    bool unifiable() const { return formatOf(a.type).bits == 16; }
    bool needsUnified() const { return blocks || multipliers || node.ports.count("cu_seq_len_q") || node.ports.count("cu_seq_len_kv"); }

    int64_t length() { return t.chance(0.1) ? 1 : t.chance(0.06) ? t.between(65, 200) : t.chance(0.2) ? t.pick({16, 32, 64}) : t.between(2, 48); }

    int64_t headDimension() {
        int64_t unit = fp8 ? 16 : 8;
        if (a.queries * a.keys > 4096) return unit * t.between(1, 2);
        return t.chance(0.15) ? t.pick({64, 64, 80, 128, backward && t.sm != 90 ? 96 : mx ? 192 : fp8 ? 128 : 256}) : unit * t.between(1, 4);
    }

    int64_t divisorOf(int64_t n) {
        int64_t d = t.between(1, n);
        while (n % d) d--;
        return d;
    }

    Shape drawLengths(int64_t most, Shape &starts, bool gaps) {
        Shape lengths;
        starts = {0};
        for (int64_t b = 0; b < a.batch; b++) {
            lengths.push_back(!padded || t.chance(0.25) ? most : b > 0 && t.chance(0.06) ? 0 : t.between(1, most));
            starts.push_back(starts.back() + (gaps ? t.between(lengths.back(), most) : lengths.back()));
        }
        return lengths;
    }

    // operand makes a tensor of queries or of keys, in one of the layouts that programs use.
    Tensor *operand(const std::string &name, Role role, const Shape &dims, bool ofQueries) {
        bool ragged = ofQueries ? raggedQ : raggedKV;
        Shape order = ragged ? Shape{0, 2, 1, 3} : t.pick<Shape>({{0, 1, 2, 3}, {0, 1, 2, 3}, {0, 2, 1, 3}, {2, 0, 1, 3}});
        // A gap of two more rows is a slice of a packed QKV tensor.
        Shape strides = stridesFor(dims, order, t.pick<int64_t>({0, 0, 0, 0, 16, 2 * dims[3]}));
        Tensor *x = role == Role::Input ? t.input(name, a.type, dims, strides, -1.5, 1.5) : t.tensor(name, a.type, role, dims, strides);
        if (ragged) makeRagged(x, ofQueries);
        return x;
    }

    // like makes a gradient, which usually has its tensor's layout and always its ragged offsets.
    Tensor *like(const std::string &name, Role role, const Tensor *x, bool ofQueries) {
        if (!x->offsets && t.chance(0.2)) return operand(name, role, x->dims, ofQueries);
        Tensor *y = t.input(name, a.type, x->dims, x->strides);
        y->role = role, y->offsets = x->offsets, y->lengths = x->lengths;
        return y;
    }

    void makeRagged(Tensor *x, bool ofQueries) {
        Shape offsets = ofQueries ? queryStarts : keyStarts;
        if (multipliers) x->multiplier = x->strides[2];
        for (int64_t &offset : offsets) offset *= x->strides[2] / x->multiplier;
        x->offsets = t.integers(x->name + "_offsets", offsetType, offsets);
        x->lengths = ofQueries ? a.queryLengths : a.keyLengths;
    }

    // perRow makes a tensor with one f32 for each query.
    Tensor *perRow(const std::string &name, Role role) {
        Shape dims{a.batch, a.heads, a.queries, 1};
        bool tokenMajor = raggedStats || (t.since(backward ? 92600 : 91200) && t.option(name + "=bsh", 0.1));
        Tensor *x = t.tensor(name, Type::F32, role, dims, stridesFor(dims, tokenMajor ? Shape{0, 2, 1, 3} : axes(4)));
        if (raggedStats) makeRagged(x, true);
        return x;
    }

    void drawOperands() {
        a.batch = t.between(1, 3), a.heads = t.pick({1, 2, 2, 3, 4, 4, 6});
        a.queries = length(), a.keys = t.chance(0.4) ? a.queries : length();
        if (blocks) a.queries = t.between(100, 270), a.keys = t.between(129, 400);
        if (backward && a.queries == 1 && a.keys == 1) a.keys = 2;
        if (a.queries * a.keys > 4096) a.batch = std::min<int64_t>(a.batch, 2), a.heads = std::min<int64_t>(a.heads, 2);
        int64_t keyHeads = t.chance(0.6) ? a.heads : divisorOf(a.heads), valueHeads = t.chance(0.9) ? keyHeads : divisorOf(a.heads);
        int64_t dQK = headDimension(), dV = t.chance(0.7) ? dQK : headDimension();
        t.note("b=" + number(a.batch) + " h=" + text({a.heads, keyHeads, valueHeads}) + " s=" + text({a.queries, a.keys}) + " d=" + text({dQK, dV}));

        padded = t.chance(0.4);
        paged = padded && !mx && !backward && (!fp8 || t.since(0)) && t.chance(0.3);
        raggedQ = padded && !mx && (t.sm >= 90 || t.since(91801)) && t.option("ragged", 0.4);
        raggedKV = raggedQ && !paged;
        raggedStats = raggedQ && !(backward && t.sm < 90) && t.option("ragged-stats", 0.6);
        if (raggedQ && t.chance(0.3)) offsetType = Type::I64;
        bool gaps = raggedQ && t.option("gaps", 0.2);
        a.queryLengths = drawLengths(a.queries, queryStarts, gaps), a.keyLengths = drawLengths(a.keys, keyStarts, gaps);
        if (padded) drawPadding();
        multipliers = raggedQ && !backward && unifiable() && t.since(92400) && t.option("offset-multiplier", 0.2);
        if (raggedKV && (backward || t.since(0)) && t.option("max-total", 0.5)) {
            node.numbers["max_total_seq_len_q"] = queryStarts.back(), node.numbers["max_total_seq_len_kv"] = keyStarts.back();
        }

        a.q = operand("Q", Role::Input, {a.batch, a.heads, a.queries, dQK}, true);
        a.k = operand("K", Role::Input, {a.batch, keyHeads, a.keys, dQK}, false);
        a.v = operand("V", Role::Input, {a.batch, valueHeads, a.keys, dV}, false);
        node.in = {a.q, a.k, a.v};
        if (paged) drawPages();
    }

    void drawPadding() {
        t.note("lengths=" + text(a.queryLengths) + text(a.keyLengths));
        node.numbers["padding_mask"] = true;
        for (auto [side, lengths] : {std::pair{"q", a.queryLengths}, std::pair{"kv", a.keyLengths}}) {
            std::string name = std::string("seq_len_") + side;
            if (!backward && unifiable() && t.since(92500) && t.option("cu_" + name, 0.12)) {
                name = "cu_" + name;
                lengths.insert(lengths.begin(), 0);
                std::partial_sum(lengths.begin(), lengths.end(), lengths.begin());
            }
            node.ports[name] = t.integers(name, Type::I32, lengths);
        }
    }

    // page scatters x over a container, among pages that belong to no sequence.
    Tensor *page(Tensor *x, const std::string &port, int64_t size) {
        int64_t each = (a.keys + size - 1) / size;
        Shape pages = t.shuffled(axes(a.batch * each + t.between(0, 2))), dims{int64_t(pages.size()), x->dims[1], size, x->dims[3]};
        Tensor *container = t.input(x->name + "_pages", a.type, dims, stridesFor(dims, t.pick<Shape>({{0, 1, 2, 3}, {0, 2, 1, 3}})));
        Tensor *table = node.ports[port] = t.tensor(x->name + "_table", Type::I32, Role::Input, {a.batch, 1, each, 1});
        std::copy_n(pages.begin(), table->data.size(), table->data.begin());
        forEach(x->dims, [&](const Shape &i) { at(container, pages[i[0] * each + i[2] / size], i[1], i[2] % size, i[3]) = at(x, i); });
        if (t.since(91002) && t.option("packed-" + table->name, 0.15)) {
            Shape offsets{0};
            for (int64_t keys : a.keyLengths) offsets.push_back(offsets.back() + table->lengths.emplace_back((keys + size - 1) / size));
            table->offsets = t.integers(table->name + "_offsets", Type::I32, offsets);
        }
        x->role = Role::Virtual;
        return container;
    }

    void drawPages() {
        int64_t size = t.pick({1, 2, 4, 8, 16, 32, 64}), which = t.pick({1, 2, 3, 3, 3, 3});
        t.note(std::string("paged-") + (which & 1 ? "k" : "") + (which & 2 ? "v" : "") + "=" + number(size));
        if (which & 1) node.in[1] = page(a.k, "paged_attention_k_table", size);
        if (which & 2) node.in[2] = page(a.v, "paged_attention_v_table", size);
        if ((which == 3 && a.keys % size) || t.chance(0.5)) node.numbers["paged_attention_max_seq_len_kv"] = a.keys;
    }

    void drawScale() {
        int64_t form = t.between(0, t.since(92200) ? 6 : 5);
        t.note(std::string("scale=") + std::vector{"none", "device", "by-value", "by-value", "number", "number", "constant"}[form]);
        if (form == 0) return;
        a.scale = float(t.pick({1.0, 1.0, 1.0, 0.3, 3.0}) / std::sqrt(a.q->dims[3]));
        if (form == 4 || form == 5) node.numbers["attn_scale"] = a.scale;
        else node.ports["attn_scale"] = t.scalar("scale", form == 1 ? Role::Input : form == 6 ? Role::Constant : Role::ByValue, a.scale);
    }

    void drawBand() {
        if (t.chance(0.45)) return;
        // Frontend 1.12 accepts this option in an FP8 backward pass, and then builds a graph with no mask.
        bool dropped = fp8 && backward && !t.since(0);
        a.bottomRight = (padded || a.queries <= a.keys) && (!fp8 || t.sm >= 100) && !dropped && t.option("bottom-right", 0.35);
        if ((fp8 && !t.since(0)) || t.chance(0.4)) {
            a.right = 0, node.numbers[a.bottomRight ? "causal_mask_bottom_right" : "causal_mask"] = true;
            return t.note("causal");
        }
        if (a.bottomRight) node.numbers["bottom_right"] = true;
        if ((padded || a.queries <= a.keys) && t.chance(0.7)) a.left = t.between(1, a.keys + 1);
        if (!a.left || t.chance(0.8)) a.right = t.chance(0.5) ? 0 : t.between(1, a.keys);
        if (a.left) t.note("left=" + number(node.numbers["diagonal_band_left_bound"] = *a.left));
        if (a.right) t.note("right=" + number(node.numbers["diagonal_band_right_bound"] = *a.right));
    }

    Shape scoreDims() const { return {a.batch, a.heads, a.queries, a.keys}; }

    void drawBias() {
        Shape dims = scoreDims();
        for (int axis = 0; axis < 4; axis++) {
            if (t.chance(std::vector{0.5, 0.5, 0.25, paged ? 0 : 0.05}[axis])) dims[axis] = 1;
        }
        Shape strides = stridesFor(dims, t.pick<Shape>({{0, 1, 2, 3}, {0, 1, 2, 3}, {0, 2, 1, 3}}), t.chance(0.3) ? (8 - dims[3] % 8) : 0);
        a.bias = node.ports["bias"] = t.input("bias", t.option("f32-bias", 0.15) ? Type::F32 : a.type, dims, strides, -2, 2);
        t.note("bias=" + text(dims));
        // PyTorch turns a boolean mask into a bias of −∞.
        if (dims[3] > 1 && t.option("infinite-bias", 0.2)) {
            for (Number &x : a.bias->data) x = t.chance(0.3) ? -INFINITY : x.value;
        }
        // It also expands a mask with strides of 0.
        if (dims != scoreDims() && dims[3] == a.keys && t.option("expanded-bias", 0.2)) {
            Tensor narrow = *a.bias;
            for (int axis = 0; axis < 3; axis++) a.bias->strides[axis] *= dims[axis] > 1;
            a.bias->dims = scoreDims(), a.bias->data.clear();
            forEach(scoreDims(), [&](const Shape &i) { a.bias->data.push_back(at(&narrow, i)); });
        }
    }

    void drawScoreMod() {
        std::vector<Node> *nodes = &node.scoreMod;
        auto apply = [&](const std::string &mode, std::vector<Tensor *> in, Type type = Type::F32, int axis = -1) {
            Node &n = nodes->emplace_back(Node{"pointwise", in, {t.tensor(mode + number(t.graph.tensors.size()), type, Role::Virtual, scoreDims())}});
            n.enums["mode"] = mode;
            if (axis >= 0) n.numbers["axis"] = axis;
            return n.out[0];
        };
        a.scoreMod = t.pick({ScoreMod::SoftCap, ScoreMod::SoftCap, ScoreMod::RelativePosition, ScoreMod::PrefixCausal});
        t.note(std::vector{"", "soft-cap", "relative-position", "prefix-causal"}[int(a.scoreMod)]);
        a.scoreModParameter = a.scoreMod == ScoreMod::RelativePosition ? -0.125 : t.between(1, 8);
        Tensor *s = t.tensor("score", Type::F32, Role::Virtual, scoreDims());
        Tensor *parameter = t.scalar("parameter", t.pick({Role::Literal, Role::ByValue}), a.scoreModParameter);
        if (a.scoreMod == ScoreMod::SoftCap) {
            Tensor *x = apply("DIV", {s, parameter});
            apply("MUL", {apply("TANH_FWD", {x}), parameter});
            if (!backward) return;
            nodes = &node.scoreModBackward;
            apply("DIV", {apply("TANH_BWD", {apply("MUL", {t.tensor("dScore", Type::F32, Role::Virtual, scoreDims()), parameter}), x}), parameter});
            return;
        }
        Tensor *row = apply("GEN_INDEX", {s}, Type::F32, 2), *column = apply("GEN_INDEX", {s}, Type::F32, 3);
        if (a.scoreMod == ScoreMod::RelativePosition) {
            apply("ADD", {s, apply("MUL", {apply("ABS", {apply("SUB", {row, column})}), parameter})});
        } else {
            Tensor *causal = apply("CMP_GE", {row, column}, Type::Bit), *prefix = apply("CMP_LT", {column, parameter}, Type::Bit);
            apply("BINARY_SELECT", {s, t.scalar("masked", Role::Literal, -INFINITY), apply("LOGICAL_OR", {causal, prefix}, Type::Bit)});
        }
    }

    void drawDropout() {
        float probability = t.pick({0.1, 0.25, 0.5});
        a.keepScale = 1 / (1 - probability);
        if (!fp8 && !needsUnified() && t.option("dropout-mask", 0.25)) {
            a.keep = node.ports["dropout_mask"] = t.tensor("keep", a.type, Role::Input, scoreDims());
            for (Number &x : a.keep->data) x = !t.chance(probability);
            node.ports["dropout_scale"] = t.scalar("keep_scale", Role::ByValue, a.keepScale);
            if (backward) node.ports["dropout_scale_inv"] = t.scalar("keep_scale_inv", Role::ByValue, 1 - probability);
            return;
        }
        t.note("dropout");
        int64_t seed = t.between(0, int64_t(1) << 40), offset = 4 * t.between(0, 1000);
        auto philox = [&](Trial &in, Node &n) {
            n.numbers["dropout"] = probability;
            n.ports["seed"] = in.integers("seed", Type::I64, {seed}), n.ports["offset"] = in.integers("offset", Type::I64, {offset});
        };
        philox(t, node);
        a.keep = t.tensor("keep", Type::F32, Role::Virtual, scoreDims());
        if (!fp8 && t.option("rng-dump", 0.2)) node.ports["rng_dump"] = t.tensor("rng_dump", Type::F32, Role::Output, scoreDims());

        // The mask depends on the seed, the offset and the sizes alone, so a plain forward pass can dump it.
        Trial plain(t.settings, t.next(), t.sm);
        plain.graph.io = Type::F16, plain.description = t.description;
        auto half = [&](const char *name, const Tensor *x) { return plain.input(name, Type::F16, x->dims, {}); };
        Tensor *o = plain.tensor("O", Type::F16, Role::Output, {a.batch, a.heads, a.queries, a.v->dims[3]});
        Node &dumper = plain.add({"sdpa", {half("Q", a.q), half("K", a.k), half("V", a.v)}, {o, nullptr}});
        philox(plain, dumper);
        Tensor *dump = dumper.ports["rng_dump"] = plain.tensor("rng_dump", Type::F32, Role::Output, scoreDims());
        try {
            plain.run();
        } catch (Failure &failure) {
            failure.reason = "dumping the mask: " + failure.reason;
            throw;
        }
        requireBernoulli(dump->got, 1 - probability);
        std::copy(dump->got.begin(), dump->got.end(), a.keep->data.begin());
        if (!node.ports.count("rng_dump")) return;
        forEach(scoreDims(), [&](const Shape &i) { at(node.ports["rng_dump"], i) = a.sees(i[0], i[1], i[2], i[3]) ? at(a.keep, i) : unspecified; });
    }

    // factor appends an FP8 scale or descale to the node's arguments.
    double factor(const std::string &name, double value) {
        if (!fp8) return 1;
        return node.in.emplace_back(t.scalar(name, Role::Input, value))->data[0].value;
    }

    double descale(const std::string &name) { return factor("descale_" + name, t.pick({0.5, 0.75, 1.0, 1.25})); }

    // dequantized gives x MXFP8 scales along an axis, appends them to the node's arguments, and returns the products.
    Tensor *dequantized(Tensor *x, size_t axis) {
        Shape dims = x->dims;
        dims[axis] = (dims[axis] + 127) / 128 * 4, dims[5 - axis] = (dims[5 - axis] + 127) / 128 * 128;
        Tensor *scales = node.in.emplace_back(t.input(x->name + "_scales", Type::E8M0, dims, stridesFor(dims, axes(4))));
        (axis == 3 ? scales->swizzled : scales->stacked) = true;
        for (Number &s : scales->data) s = t.between(125, 128);
        Tensor *y = t.tensor(x->name + "_dequantized", Type::BF16, Role::Virtual, x->dims);
        forEach(x->dims, [&](const Shape &i) {
            Shape block = i;
            block[axis] /= 32;
            at(y, i) = std::ldexp(at(x, i).value, at(scales, block).value - 127);
        });
        return y;
    }

    void expectAmax(const std::string &name, Number value) {
        if (!fp8) return;
        Role role = !backward && t.since(0) && t.option("no-amax_" + name, 0.15) ? Role::Virtual : Role::Output;
        node.out.emplace_back(t.tensor("amax_" + name, Type::F32, role, {1, 1, 1, 1}, {1, 1, 1, 1}))->data[0] = value;
    }

    Tensor *expect(Tensor *x, const std::vector<Number> &values, double scale = 1) {
        for (size_t i = 0; i < values.size(); i++) x->data[i] = stored(x->type, values[i] * scale);
        return x;
    }

    void noteEmptyRows(const AttentionForward &forward) {
        bool any = false;
        int64_t n = 0;
        forEach({a.batch, a.heads, a.queries}, [&](const Shape &i) { any |= forward.stats[n++].value == -INFINITY && i[2] < a.queryLengths[i[0]]; });
        if (any) t.note("empty-rows");
    }

    void run() {
        t.add(node);
        int before = t.settings.attentionRuns ? t.settings.attentionRuns() : 0;
        t.run();
        t.compare();
        if (!(mx && backward) && t.settings.attentionRuns && t.settings.attentionRuns() == before) throw Failure{Verdict::Unfused, "no attention operation ran"};
    }
};

} // namespace

void attentionForward(Trial &t) {
    Drawing d(t, false);
    Attention &a = d.a;
    a.descaleQ = d.descale("q"), a.descaleK = d.descale("k"), a.descaleV = d.descale("v");
    double scaleS = t.pick({1, 16, 64});
    d.factor("descale_s", 1 / scaleS), a.scaleS = d.factor("scale_s", scaleS);
    double scaleO = d.factor("scale_o", t.pick({1, 3, 16}));
    AttentionForward want = attend(a);
    d.noteEmptyRows(want);

    Tensor *o = d.operand("O", Role::Output, {a.batch, a.heads, a.queries, a.v->dims[3]}, true), *stats = nullptr;
    if (d.fp8 && t.sm >= 100 && t.since(91300) && t.option("half-output", 0.3)) o->type = t.pick({Type::F16, Type::BF16});
    d.expect(o, want.o, scaleO);
    if (t.option("stats", 0.6)) {
        bool base2 = t.since(92700) && t.option("log2", 0.15);
        if (base2) d.node.numbers["stats_use_log2"] = true;
        stats = d.expect(d.perRow("stats", Role::Output), want.stats, base2 ? M_LOG2E : 1);
    }
    bool apart = t.since(92100); // before, the maximum and the sum come together, in place of stats
    if (t.since(0) && !d.fp8 && (apart || !stats) && t.chance(0.2)) {
        if (t.option("max", apart ? 0.8 : 1)) d.node.ports["logit_max"] = d.expect(d.perRow("max", Role::Output), want.max);
        if (t.option("sum-exp", apart ? 0.8 : 1)) d.node.ports["score_sum_exp"] = d.expect(d.perRow("sum_exp", Role::Output), want.sumExp);
    }
    if (t.since(91301) && !d.needsUnified() && t.option("composite", 0.15)) d.node.numbers["composite"] = true;
    d.node.out = {o, stats};
    d.expectAmax("s", want.amaxS), d.expectAmax("o", amax(want.o));
    d.run();
}

void attentionBackward(Trial &t) {
    Drawing d(t, true);
    Attention &a = d.a;
    Tensor *o = d.operand("O", Role::Input, {a.batch, a.heads, a.queries, a.v->dims[3]}, true);
    Tensor *dO = d.like("dO", Role::Input, o, true), *stats = d.perRow("stats", Role::Input);
    d.node.in.insert(d.node.in.end(), {o, dO, stats});
    a.descaleQ = d.descale("q"), a.descaleK = d.descale("k"), a.descaleV = d.descale("v"), a.descaleO = d.descale("o"), a.descaleDO = d.descale("dO");
    double scaleS = t.pick({1, 16, 64}), scaleDS = t.pick({1, 8, 32});
    d.factor("descale_s", 1 / scaleS), d.factor("descale_dP", 1 / scaleDS), a.scaleS = d.factor("scale_s", scaleS);
    double scaleDQ = d.factor("scale_dQ", t.pick({1, 3, 8})), scaleDK = d.factor("scale_dK", t.pick({1, 3, 8})), scaleDV = d.factor("scale_dV", t.pick({1, 3, 8}));
    a.scaleDS = d.factor("scale_dP", scaleDS);

    AttentionForward forward = attend(a);
    d.noteEmptyRows(forward);
    for (size_t i = 0; i < o->data.size(); i++) o->data[i] = nearest(a.type, forward.o[i].value / a.descaleO);
    for (size_t i = 0; i < stats->data.size(); i++) stats->data[i] = nearest(Type::F32, forward.stats[i].value);
    AttentionBackward want = attendBackward(a, o, dO, stats);

    d.node.out = {
        d.expect(d.like("dQ", Role::Output, a.q, true), want.dQ, scaleDQ),
        d.expect(d.like("dK", Role::Output, a.k, false), want.dK, scaleDK),
        d.expect(d.like("dV", Role::Output, a.v, false), want.dV, scaleDV),
    };
    d.expectAmax("dQ", amax(want.dQ)), d.expectAmax("dK", amax(want.dK)), d.expectAmax("dV", amax(want.dV)), d.expectAmax("dP", want.amaxDS);
    if (a.bias && t.option("dBias", 0.6)) {
        bool expanded = std::count(a.bias->strides.begin(), a.bias->strides.end(), 0);
        d.node.ports["dbias"] = d.expect(t.tensor("dBias", a.bias->type, Role::Output, a.bias->dims, expanded ? Shape{} : a.bias->strides), want.dBias);
    }
    if (a.sink && t.option("dSink", 0.8)) (d.node.ports["dsink_token"] = t.tensor("dSink", Type::F32, Role::Output, a.sink->dims))->data = want.dSink;
    if (t.option("deterministic", 0.2)) d.node.numbers["deterministic_algorithm"] = true;
    d.run();
}

namespace {

void mxfp8Forward(Trial &t) {
    Drawing d(t, false, true);
    Attention &a = d.a;
    Tensor *o = d.operand("O", Role::Output, {a.batch, a.heads, a.queries, a.v->dims[3]}, true);
    a.q = d.dequantized(a.q, 3), a.k = d.dequantized(a.k, 3), a.v = d.dequantized(a.v, 2), a.type = Type::BF16;
    AttentionForward want = attend(a);
    d.noteEmptyRows(want);
    o->type = t.pick({Type::F16, Type::BF16, o->type});
    d.node.out = {d.expect(o, want.o), t.option("stats", 0.6) ? d.expect(d.perRow("stats", Role::Output), want.stats) : nullptr};
    if (t.option("composite", 0.3)) d.node.numbers["composite"] = true;
    d.expectAmax("o", amax(want.o));
    d.run();
}

// The two copies of an operand are unrelated here, so that taking the wrong one shows.
void mxfp8Backward(Trial &t) {
    Drawing d(t, true, true);
    Attention &a = d.a;
    Tensor *q = a.q, *k = a.k, *v = a.v, *qT = d.like("Q_T", Role::Input, q, true), *kT = d.like("K_T", Role::Input, k, false);
    Tensor *dO = d.operand("dO", Role::Input, {a.batch, a.heads, a.queries, v->dims[3]}, true), *dOT = d.like("dO_T", Role::Input, dO, true);
    a.type = Type::BF16;
    Tensor *o = d.like("O", Role::Input, dO, true), *stats = d.perRow("stats", Role::Input);
    a.dOForDelta = d.like("dO_16", Role::Input, dO, true);
    d.node.in = {q, qT, k, kT, v, o, a.dOForDelta, dO, dOT, stats};
    a.q = d.dequantized(q, 3), a.qForDK = d.dequantized(qT, 2), a.k = d.dequantized(k, 3), a.kForDQ = d.dequantized(kT, 2), a.v = d.dequantized(v, 3);
    dO = d.dequantized(dO, 3), a.dOForDV = d.dequantized(dOT, 2);

    AttentionForward forward = attend(a);
    d.noteEmptyRows(forward);
    for (size_t i = 0; i < o->data.size(); i++) o->data[i] = nearest(a.type, forward.o[i].value);
    for (size_t i = 0; i < stats->data.size(); i++) stats->data[i] = nearest(Type::F32, forward.stats[i].value);
    AttentionBackward want = attendBackward(a, o, dO, stats);
    d.node.out = {d.expect(d.like("dQ", Role::Output, q, true), want.dQ), d.expect(d.like("dK", Role::Output, k, false), want.dK), d.expect(d.like("dV", Role::Output, v, false), want.dV)};
    d.expectAmax("dQ", amax(want.dQ)), d.expectAmax("dK", amax(want.dK)), d.expectAmax("dV", amax(want.dV));
    if (a.sink && t.option("dSink", 0.8)) (d.node.ports["dsink_token"] = t.tensor("dSink", Type::F32, Role::Output, a.sink->dims))->data = want.dSink;
    d.run();
}

} // namespace

// The frontend builds MXFP8 attention only for Blackwell.
void mxfp8Attention(Trial &t) {
    if (!Trial::since(92100) || t.sm < 100) return scaledMatmul(t);
    t.option("backward", 0.5) ? mxfp8Backward(t) : mxfp8Forward(t);
}
