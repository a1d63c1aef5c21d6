#include "harness.h"

static const double epsilon = 0.01;

TEST(fusion_conv_bias_norm_activation) {
    Tensor *x = F32(2, 3, 5, 6), *w = F32(4, 3, 3, 3), *y = filled(F32(2, 4, 5, 6), NAN), *bias = F32(1, 4, 1, 1);
    Tensor *scale = like(bias), *shift = like(bias), *mean = like(bias), *variance = positive(like(bias));
    miopenFusionPlanDescriptor_t plan;
    miopenFusionOpDescriptor_t conv, add, norm, activate, found;
    miopenOperatorArgs_t args;
    OK(miopenCreateFusionPlan(&plan, miopenVerticalFusion, x->d));
    BAD(miopenCompileFusionPlan(handle, plan));
    miopenConvolutionDescriptor_t d = describe(&same_3x3);
    OK(miopenCreateOpConvForward(plan, &conv, d, w->d));
    OK(miopenDestroyConvolutionDescriptor(d));
    OK(miopenCreateOpBiasForward(plan, &add, bias->d));
    OK(miopenCreateOpBatchNormInference(plan, &norm, miopenBNSpatial, scale->d));
    OK(miopenCreateOpActivationForward(plan, &activate, miopenActivationLEAKYRELU));
    OK(miopenFusionPlanGetOp(plan, 2, &found));
    CHECK(found == norm);
    BAD(miopenFusionPlanGetOp(plan, 4, &found));
    OK(miopenCompileFusionPlan(handle, plan));

    OK(miopenCreateOperatorArgs(&args));
    OK(miopenSetOpArgsConvForward(args, conv, &one, &zero, w->p));
    BAD(miopenSetOpArgsConvForward(args, add, &one, &zero, w->p));
    OK(miopenSetOpArgsBiasForward(args, add, &one, &zero, bias->p));
    OK(miopenSetOpArgsBatchNormInference(args, norm, &one, &zero, scale->p, shift->p, mean->p, variance->p, epsilon));
    BAD(miopenExecuteFusionPlan(handle, plan, DP(x), DP(y), args));
    OK(miopenSetOpArgsActivForward(args, activate, &one, &zero, 0.1, 0, 0));
    OK(miopenExecuteFusionPlan(handle, plan, DP(x), DP(y), args));
    double *sums = plus_bias(convolve(&same_3x3, FORWARD, x, w, y), y, bias);
    double *want = leaky(batch_norm(miopenBNSpatial, y, sums, scale, shift, mean, variance, epsilon).y, y->count, 0.1);
    EXPECT(y, want);

    miopenConvFwdAlgorithm_t algorithms[5];
    int count;
    OK(miopenFusionPlanConvolutionGetAlgo(plan, 5, &count, algorithms));
    CHECK(count >= 1);
    OK(miopenSetOpArgsActivForward(args, activate, &(float){2}, &one, 0.1, 0, 0));
    FOR(i, count) {
        size_t bytes;
        y = like(y);
        OK(miopenFusionPlanConvolutionSetAlgo(plan, algorithms[i]));
        OK(miopenFusionPlanGetWorkSpaceSize(handle, plan, &bytes, algorithms[i]));
        OK(miopenExecuteFusionPlan_v2(handle, plan, DP(x), DP(y), args, space(bytes), bytes));
        EXPECT(y, blended(want, 2, 1, y));
    }
    OK(miopenDestroyOperatorArgs(args));
    OK(miopenDestroyFusionPlan(plan));
    BAD(miopenFusionPlanGetOp(plan, 0, &found));
}

TEST(fusion_norm_training_and_back) {
    Tensor *x = F32(3, 2, 4, 3), *y = BLANK(x), *dy = like(x), *dx = BLANK(x), *scale = positive(F32(2)), *bias = F32(2);
    Tensor *mean = F32(2), *inv_std = F32(2), *running_mean = F32(2), *running_variance = F32(2), *dscale = F32(2), *dbias = F32(2);
    miopenFusionPlanDescriptor_t forward, backward;
    miopenFusionOpDescriptor_t norm, activate;
    miopenOperatorArgs_t args;
#define NORMALISED batch_norm(miopenBNSpatial, x, x->v, scale, bias, NULL, NULL, epsilon)
    OK(miopenCreateOperatorArgs(&args));
    OK(miopenCreateFusionPlan(&forward, miopenVerticalFusion, x->d));
    OK(miopenCreateOpBatchNormForward(forward, &norm, miopenBNSpatial, true));
    OK(miopenCreateOpActivationForward(forward, &activate, miopenActivationRELU));
    OK(miopenCompileFusionPlan(handle, forward));
    OK(miopenSetOpArgsBatchNormForward(args, norm, &one, &zero, scale->p, bias->p, mean->p, inv_std->p, running_mean->p, running_variance->p, 0.5, epsilon));
    OK(miopenSetOpArgsActivForward(args, activate, &one, &zero, 0, 0, 0));
    OK(miopenExecuteFusionPlan(handle, forward, DP(x), DP(y), args));
    EXPECT(y, leaky(NORMALISED.y, y->count, 0));
    EXPECT(running_mean, blended(NORMALISED.mean, 0.5, 0.5, running_mean));

    OK(miopenCreateFusionPlan(&backward, miopenVerticalFusion, dy->d));
    OK(miopenCreateOpBatchNormBackward(backward, &norm, miopenBNSpatial));
    OK(miopenCreateOpActivationBackward(backward, &activate, miopenActivationRELU));
    OK(miopenCompileFusionPlan(handle, backward));
    OK(miopenSetOpArgsBatchNormBackward(args, norm, &one, &zero, x->p, scale->p, bias->p, dscale->p, dbias->p, mean->p, inv_std->p));
    OK(miopenSetOpArgsActivBackward(args, activate, &one, &zero, y->p, NULL, 0, 0, 0));
    OK(miopenExecuteFusionPlan(handle, backward, DP(dy), DP(dx), args));
    EXPECT(dx, GRADIENT(x, dot(leaky(NORMALISED.y, y->count, 0), dy)));
    EXPECT(dscale, GRADIENT(scale, dot(leaky(NORMALISED.y, y->count, 0), dy)));
    EXPECT(dbias, GRADIENT(bias, dot(leaky(NORMALISED.y, y->count, 0), dy)));
}

TEST(fusion_in_one_call) {
    Tensor *x = tensor(miopenHalf, CHANNELS_LAST, DIMS(2, 8, 5, 6)), *w = tensor(miopenHalf, CHANNELS_LAST, DIMS(8, 8, 3, 3));
    Tensor *y = like(x), *bias = tensor(miopenHalf, PACKED, DIMS(1, 8, 1, 1));
    /* The residual is the output's own memory. */
    OK(miopenConvolutionBiasActivationForward(handle, &(float){0.5}, DP(x), DP(w), describe(&same_3x3), miopenConvolutionFwdAlgoGEMM, NULL, 0,
                                              &(float){2}, DP(y), DP(bias), activation(miopenActivationRELU, 0, 0, 0), DP(y)));
    EXPECT(y, leaky(plus_bias(blended(convolve(&same_3x3, FORWARD, x, w, y), 0.5, 2, y), y, bias), y->count, 0));
}
