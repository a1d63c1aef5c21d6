// One oneDNN convolution or matmul on a caller's buffers, with the reorders that it needs.
#include <oneapi/dnnl/dnnl.h>

// The passes of ir.Conv, and then matmul.
enum { FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS, MATMUL };

typedef struct {
	int rank;
	dnnl_dims_t dims, strides;
	void *data;
	// any_layout lets oneDNN choose the layout. untimed leaves the reorder out of a run.
	int any_layout, untimed;
} operand;

typedef struct {
	int kind;
	operand operands[3]; // x, w, y; or a, b, c
	dnnl_dims_t stride, dilation, pad, pad_after;
} request;

typedef struct {
	request request;
	dnnl_primitive_t primitive, reorders[3];
	dnnl_memory_t callers[3], own[3];
	const char *name;
} route;

dnnl_status_t route_build(route *r);
// With everything set, the untimed reorders run too.
dnnl_status_t route_run(route *r, int everything);
void route_free(route *r);
