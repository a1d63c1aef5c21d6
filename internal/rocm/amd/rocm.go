package amd

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"unsafe"
)

// ROCm is an installation. HIP and its compiler are needed; without MIOpen or hipBLASLt there are fewer solvers.
type ROCm struct {
	HIP, Compiler, MIOpen, BLAS *Library
	// Major and Minor are the release. Major is 6 or 7.
	Major, Minor int
}

const (
	hipFunctions = `hipRuntimeGetVersion hipGetDeviceCount hipGetDevice hipSetDevice hipDeviceGetName hipDeviceGetAttribute hipGetDevicePropertiesR0600
		hipDeviceSynchronize hipMalloc hipFree
		hipMemcpyAsync hipStreamCreateWithFlags hipStreamDestroy hipStreamSynchronize hipStreamIsCapturing hipThreadExchangeStreamCaptureMode
		hipEventCreate hipEventDestroy hipEventRecord hipEventSynchronize hipEventElapsedTime hipModuleLoadData hipModuleUnload hipModuleGetFunction hipModuleLaunchKernel`
	compilerFunctions = `hiprtcCreateProgram hiprtcCompileProgram hiprtcGetProgramLogSize hiprtcGetProgramLog hiprtcGetCodeSize hiprtcGetCode
		hiprtcDestroyProgram`
	miopenFunctions = `miopenGetVersion miopenCreateWithStream miopenDestroy miopenSetStream
		miopenCreateTensorDescriptor miopenSetTensorDescriptor miopenDestroyTensorDescriptor
		miopenCreateConvolutionDescriptor miopenInitConvolutionNdDescriptor miopenSetConvolutionGroupCount miopenSetConvolutionAttribute
		miopenDestroyConvolutionDescriptor
		miopenConvolutionForwardGetWorkSpaceSize miopenFindConvolutionForwardAlgorithm
		miopenConvolutionForwardGetSolution miopenConvolutionForwardCompileSolution miopenConvolutionForwardImmediate
		miopenConvolutionBackwardDataGetWorkSpaceSize miopenFindConvolutionBackwardDataAlgorithm
		miopenConvolutionBackwardDataGetSolution miopenConvolutionBackwardDataCompileSolution miopenConvolutionBackwardDataImmediate
		miopenConvolutionBackwardWeightsGetWorkSpaceSize miopenFindConvolutionBackwardWeightsAlgorithm
		miopenConvolutionBackwardWeightsGetSolution miopenConvolutionBackwardWeightsCompileSolution miopenConvolutionBackwardWeightsImmediate
		miopenBatchNormalizationForwardTraining miopenBatchNormalizationBackward miopenSoftmaxForward_V2 miopenSoftmaxBackward_V2
		miopenCreatePoolingDescriptor miopenSetNdPoolingDescriptor miopenSetPoolingIndexType miopenSetPoolingWorkSpaceIndexMode
		miopenDestroyPoolingDescriptor miopenPoolingForward miopenPoolingBackward
		miopenCreateLRNDescriptor miopenSetLRNDescriptor miopenDestroyLRNDescriptor miopenLRNForward miopenLRNBackward
		miopenBatchNormalizationForwardInference miopenOpTensor miopenSetTensor
		miopenCreateActivationDescriptor miopenSetActivationDescriptor miopenDestroyActivationDescriptor miopenActivationForward miopenActivationBackward
		miopenCreateReduceTensorDescriptor miopenSetReduceTensorDescriptor miopenDestroyReduceTensorDescriptor miopenGetReductionWorkspaceSize miopenReduceTensor
		miopenCreateDropoutDescriptor miopenRestoreDropoutDescriptor miopenDestroyDropoutDescriptor miopenDropoutForward
		miopenCreateRNNDescriptor miopenSetRNNDescriptor miopenDestroyRNNDescriptor miopenGetRNNParamsSize miopenGetRNNWorkspaceSize miopenRNNForwardInference
		miopenCreateCTCLossDescriptor miopenSetCTCLossDescriptor miopenDestroyCTCLossDescriptor miopenGetCTCLossWorkspaceSize miopenCTCLoss`
	blasFunctions = `hipblasLtCreate hipblasLtDestroy hipblasLtGetVersion hipblasLtMatrixLayoutCreate hipblasLtMatrixLayoutSetAttribute
		hipblasLtMatrixLayoutDestroy hipblasLtMatmulDescCreate hipblasLtMatmulDescSetAttribute hipblasLtMatmulDescDestroy
		hipblasLtMatmulPreferenceCreate hipblasLtMatmulPreferenceSetAttribute hipblasLtMatmulPreferenceDestroy
		hipblasLtMatmulAlgoGetHeuristic hipblasLtMatmul`
)

func bySystem(linux, windows []string) []string {
	if runtime.GOOS == "windows" {
		return windows
	}
	return linux
}

// Runtime loads HIP alone, once, which is enough to tell whether there is a GPU.
var Runtime = sync.OnceValues(func() (hip *Library, release [2]int) {
	hip = &Library{Name: "HIP", statuses: hipStatuses}
	// Release 5 is looked for only to say that it is too old.
	files := bySystem([]string{"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"}, []string{"amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"})
	// The process's streams and memory belong to the HIP that it has loaded, and a second would not know them.
	if !hip.adopt(append(files, "libamdhip64.so"), hipFunctions) {
		hip.load(directories(), files, hipFunctions)
	}
	var version int32
	if hip.Err == nil {
		hip.Err = hip.Call("hipRuntimeGetVersion", uintptr(unsafe.Pointer(&version)))
	}
	if release = [2]int{int(version / 1e7), int(version / 1e5 % 100)}; hip.Err == nil {
		hip.Version = fmt.Sprintf("%d.%d.%d", release[0], release[1], version%1e5)
		hip.require(release[0] == 6 || release[0] == 7)
	}
	return hip, release
})

// require notes that a library's version is not one whose numbers and structs are known.
func (l *Library) require(known bool) {
	if l.Err == nil && !known {
		l.Err = fmt.Errorf("%s is %s %s, and only that of ROCm 6 or 7 is understood; install one, or set ROCM_PATH to it", l.Path, l.Name, l.Version)
	}
}

// Load finds the installation, once. The other libraries are sought beside HIP first, and in the same release.
var Load = sync.OnceValue(func() *ROCm {
	hip, release := Runtime()
	r := &ROCm{
		HIP: hip, Compiler: &Library{Name: "hipRTC"}, Major: release[0], Minor: release[1],
		MIOpen: &Library{Name: "MIOpen", statuses: miopenStatuses}, BLAS: &Library{Name: "hipBLASLt", statuses: blasStatuses},
	}
	if hip.Err != nil {
		for _, l := range []*Library{r.Compiler, r.MIOpen, r.BLAS} {
			l.Err = fmt.Errorf("%s needs HIP", l.Name)
		}
		return r
	}
	places := directories()
	if filepath.IsAbs(hip.Path) {
		places = append([]string{filepath.Dir(hip.Path)}, places...)
	}
	r.Compiler.Version = hip.Version
	r.Compiler.load(places, bySystem([]string{fmt.Sprint("libhiprtc.so.", r.Major)}, compilerDLLs(release, places)), compilerFunctions)
	r.MIOpen.load(places, bySystem([]string{"libMIOpen.so.1"}, []string{"MIOpen.dll"}), miopenFunctions)
	r.BLAS.load(places, bySystem([]string{fmt.Sprint("libhipblaslt.so.", r.Major-6)}, []string{"libhipblaslt.dll", "hipblaslt.dll"}), blasFunctions)
	r.checkMIOpen()
	r.checkBLAS()
	return r
})

// compilerDLLs names hipRTC on Windows. From 7.10 on its minor version has three digits. Others of
// the same major version follow, since the graphics driver's HIP need not be the SDK's.
func compilerDLLs(release [2]int, directories []string) []string {
	names := []string{fmt.Sprintf("hiprtc%02d0%d.dll", release[0], release[1]), fmt.Sprintf("hiprtc%02d%02d.dll", release[0], release[1])}
	for _, directory := range directories {
		entries, _ := os.ReadDir(directory) // it need not exist
		for _, entry := range entries {
			if matches, _ := filepath.Match(fmt.Sprintf("hiprtc%02d*.dll", release[0]), entry.Name()); matches && !slices.Contains(names, entry.Name()) {
				names = append(names, entry.Name())
			}
		}
	}
	return slices.Compact(names)
}

func (r *ROCm) checkMIOpen() {
	var v [3]uint64
	if l := r.MIOpen; l.Err == nil {
		l.Err = l.Call("miopenGetVersion", uintptr(unsafe.Pointer(&v[0])), uintptr(unsafe.Pointer(&v[1])), uintptr(unsafe.Pointer(&v[2])))
		l.Version = fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2])
		l.require(v[0] == 3)
	}
}

func (r *ROCm) checkBLAS() {
	var handle uintptr
	var version int32
	l := r.BLAS
	if l.Err == nil {
		l.Err = l.Call("hipblasLtCreate", uintptr(unsafe.Pointer(&handle)))
	}
	if l.Err != nil {
		return
	}
	l.Err = l.Call("hipblasLtGetVersion", handle, uintptr(unsafe.Pointer(&version)))
	_ = l.Call("hipblasLtDestroy", handle) // a failure only leaks
	l.Version = fmt.Sprintf("%d.%d.%d", version/1e5, version/100%1000, version%100)
	// ROCm 6.0 has 0.6; before it, types had other numbers and structs other sizes.
	l.require(version >= 600 && version < 2e5)
}
