#include "harness.h"

/* 3×2 windows, padding 1 and 0, strides 2 and 1. */
static double *pool(miopenPoolingMode_t mode, const Tensor *x, const Tensor *y, double *in_window, double *in_image) {
    double *result = doubles(y->count);
    int height = x->dims[2], width = x->dims[3];
    FOR(i, y->count) {
        int plane = i / (y->dims[2] * y->dims[3]), top = i / y->dims[3] % y->dims[2] * 2 - 1, left = i % y->dims[3], inside = 0;
        double best = -INFINITY, sum = 0;
        FOR(tap, 6) {
            int row = top + tap / 2, column = left + tap % 2;
            if (row < 0 || row >= height) continue;
            double v = x->v[(plane * height + row) * width + column];
            sum += v, inside++;
            if (v > best) best = v, in_window[i] = tap, in_image[i] = row * width + column;
        }
        result[i] = VALUES(best, sum / inside, sum / 6)[mode];
    }
    return result;
}

TEST(pooling_2d) {
    FOR(variant, 4) {
        miopenPoolingMode_t mode = variant % 3, got_mode;
        miopenPoolingWorkspaceIndexMode_t index_mode;
        miopenIndexType_t index_type;
        miopenPoolingDescriptor_t d;
        int v[6];
        size_t bytes, narrow;
        bool image = variant == 3;
        OK(miopenCreatePoolingDescriptor(&d));
        OK(miopenSet2dPoolingDescriptor(d, mode, 3, 2, 1, 0, 2, 1));
        if (image) {
            OK(miopenSetPoolingIndexType(d, miopenIndexUint32));
            OK(miopenSetPoolingWorkSpaceIndexMode(d, miopenPoolingWorkspaceIndexImage));
        }
        OK(miopenGetPoolingIndexType(d, &index_type));
        OK(miopenGetPoolingWorkSpaceIndexMode(d, &index_mode));
        OK(miopenGet2dPoolingDescriptor(d, &got_mode, v, v + 1, v + 2, v + 3, v + 4, v + 5));
        CHECK(got_mode == mode && index_type == 2u * image && index_mode == image && !memcmp(v, (int[]){3, 2, 1, 0, 2, 1}, sizeof v));

        Tensor *x = F32(2, 2, 5, 4), *dx = like(x);
        FOR(i, x->count) x->v[i] += i / 4096.0; /* no ties */
        holding(x, x->v);
        OK(miopenGetPoolingForwardOutputDim(d, x->d, v, v + 1, v + 2, v + 3));
        CHECK(v[0] == 2 && v[1] == 2 && v[2] == 3 && v[3] == 3);
        Tensor *y = filled(F32(2, 2, 3, 3), NAN), *dy = like(y), *indices = tensor(image ? miopenInt32 : miopenInt8, PACKED, DIMS(36));
        OK(miopenPoolingGetWorkSpaceSize(y->d, &narrow));
        OK(miopenPoolingGetWorkSpaceSizeV2(d, y->d, &bytes));
        CHECK(narrow == 36 && bytes == (mode == miopenPoolingMax ? indices->bytes : 0));

        double in_window[36], in_image[36];
        if (bytes) BAD(miopenPoolingForward(handle, d, &one, DP(x), &zero, DP(y), true, indices->p, bytes - 1));
        OK(miopenPoolingForward(handle, d, &one, DP(x), &zero, DP(y), true, indices->p, bytes));
        EXPECT(y, pool(mode, x, y, in_window, in_image));
        EXPECT(indices, !bytes ? indices->v : image ? in_image : in_window);
        double *slope = GRADIENT(x, dot(pool(mode, x, y, in_window, in_image), dy));
        OK(miopenPoolingBackward(handle, d, &one, DP(y), DP(dy), DP(x), &one, DP(dx), indices->p));
        EXPECT(dx, blended(slope, 1, 1, dx));
        OK(miopenPoolingBackward(handle, d, &one, DP(y), DP(dy), DP(x), &zero, DP(dx), NULL));
        EXPECT(dx, slope);
        OK(miopenDestroyPoolingDescriptor(d));
    }
}

TEST(pooling_3d) {
    miopenPoolingDescriptor_t d;
    miopenPoolingMode_t mode;
    int axes, window[3], pad[3], stride[3], dims[5];
    OK(miopenCreatePoolingDescriptor(&d));
    OK(miopenSetNdPoolingDescriptor(d, miopenPoolingMax, 3, (int[]){2, 1, 2}, (int[]){0, 0, 0}, (int[]){2, 1, 3}));
    OK(miopenGetNdPoolingDescriptor(d, 3, &mode, &axes, window, pad, stride));
    CHECK(mode == miopenPoolingMax && axes == 3 && window[1] == 1 && pad[2] == 0 && stride[2] == 3);
    Tensor *x = holding(F32(1, 1, 2, 2, 2), VALUES(1, 2, 8, 4, 5, 6, 7, 3)), *y = F32(1, 1, 1, 2, 1), *indices = tensor(miopenInt8, PACKED, DIMS(2));
    OK(miopenGetPoolingNdForwardOutputDim(d, x->d, 5, dims));
    CHECK(!memcmp(dims, y->dims, sizeof dims));
    OK(miopenPoolingForward(handle, d, &one, DP(x), &zero, DP(y), true, indices->p, 2));
    EXPECT(y, VALUES(6, 8));
    EXPECT(indices, VALUES(5, 2));
}

/* Size 4, alpha 0.8, beta 0.75 and K 2, over [1, 5, 4, 4]. */
static double *lrn(miopenLRNMode_t mode, const Tensor *x) {
    double *y = doubles(80);
    FOR(i, 80) {
        double sum = 0;
        FOR(j, 80) {
            int c = j / 16 - i / 16, h = j / 4 % 4 - i / 4 % 4, w = j % 4 - i % 4;
            bool near = mode == miopenLRNCrossChannel ? !h && !w && c >= -1 && c <= 2 : !c && h >= -1 && h <= 2 && w >= -1 && w <= 2;
            if (near) sum += x->v[j] * x->v[j];
        }
        y[i] = x->v[i] * pow(2 + 0.8 / (mode == miopenLRNCrossChannel ? 4 : 16) * sum, -0.75);
    }
    return y;
}

TEST(lrn_both_modes) {
    FOR(mode, 2) {
        miopenLRNDescriptor_t d;
        miopenLRNMode_t got;
        unsigned size;
        double alpha, beta, k;
        size_t bytes;
        OK(miopenCreateLRNDescriptor(&d));
        OK(miopenSetLRNDescriptor(d, mode, 4, 0.8, 0.75, 2));
        OK(miopenGetLRNDescriptor(d, &got, &size, &alpha, &beta, &k));
        CHECK((int)got == mode && size == 4 && alpha == 0.8 && beta == 0.75 && k == 2);
        Tensor *x = F32(1, 5, 4, 4), *y = BLANK(x), *dy = like(x), *dx = BLANK(x);
        OK(miopenLRNGetWorkSpaceSize(y->d, &bytes));
        CHECK(bytes == y->bytes);
        void *work = space(bytes);
        OK(miopenLRNForward(handle, d, NULL, DP(x), NULL, DP(y), true, work));
        EXPECT(y, lrn(mode, x));
        OK(miopenLRNBackward(handle, d, &one, DP(y), DP(dy), DP(x), &zero, DP(dx), work));
        EXPECT(dx, GRADIENT(x, dot(lrn(mode, x), dy)));
        OK(miopenDestroyLRNDescriptor(d));
    }
}
