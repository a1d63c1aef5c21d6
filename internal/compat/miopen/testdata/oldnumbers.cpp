// A C++ client that was compiled against ROCm 6.2's numbers. It prints the statuses that it gets.
#include <miopen/miopen.h>

#include <cstdio>

int main() {
    const auto tensor_type = static_cast<miopenBackendDescriptorType_t>(29);
    const auto softmax_x = static_cast<miopenTensorArgumentId_t>(43), softmax_y = static_cast<miopenTensorArgumentId_t>(44);
    miopenBackendDescriptor_t backend;
    int64_t uid = 1;
    miopenBackendCreateDescriptor(tensor_type, &backend);
    int set = miopenBackendSetAttribute(backend, MIOPEN_ATTR_TENSOR_UNIQUE_ID, MIOPEN_TYPE_INT64, 1, &uid);

    miopenHandle_t handle;
    miopenTensorDescriptor_t row;
    miopenSoftmaxDescriptor_t softmax;
    miopenProblem_t problem;
    miopenSolution_t solution = nullptr;
    float x[2] = {3, 3}, y[2] = {0, 0};
    miopenCreate(&handle);
    miopenCreateTensorDescriptor(&row);
    miopenSet4dTensorDescriptor(row, miopenFloat, 1, 2, 1, 1);
    miopenCreateSoftmaxDescriptor(&softmax);
    miopenCreateSoftmaxProblem(&problem, softmax, miopenProblemDirectionForward);
    miopenSetProblemTensorDescriptor(problem, softmax_x, row);
    miopenSetProblemTensorDescriptor(problem, softmax_y, row);
    int found = miopenFindSolutions(handle, problem, nullptr, &solution, nullptr, 1);
    miopenTensorArgument_t arguments[] = {{softmax_x, nullptr, x}, {softmax_y, nullptr, y}};
    miopenRunSolution(handle, solution, 2, arguments, nullptr, 0);
    std::printf("%d %d %g\n", set, found, y[1]);
}
