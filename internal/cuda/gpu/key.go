package gpu

import (
	"encoding/binary"
	"fmt"
	"math"
	"reflect"
	"sync"
)

// keys remembers each configuration's key by its type and bytes, which are several times quicker to list than to print.
var keys = struct {
	sync.RWMutex
	byType map[reflect.Type]map[string]string
}{byType: map[reflect.Type]map[string]string{}}

// keyOf is a kernel's configuration, printed.
func keyOf(kernel any) string {
	v := reflect.ValueOf(kernel)
	bytes, ok := appendValue(make([]byte, 0, 512), v)
	keys.RLock()
	key := keys.byType[v.Type()][string(bytes)]
	keys.RUnlock()
	if ok && key != "" {
		return key
	}
	if key = fmt.Sprintf("%T%+v", kernel, kernel); ok {
		keys.Lock()
		defer keys.Unlock()
		if keys.byType[v.Type()] == nil {
			keys.byType[v.Type()] = map[string]string{}
		}
		keys.byType[v.Type()][string(bytes)] = key
	}
	return key
}

// appendValue appends bytes that tell v from the other values of its type, if it is made of numbers, strings, lists and structs.
func appendValue(bytes []byte, v reflect.Value) (_ []byte, ok bool) {
	switch kind := v.Kind(); {
	case kind == reflect.Bool && v.Bool():
		return append(bytes, 1), true
	case kind == reflect.Bool:
		return append(bytes, 0), true
	case v.CanInt():
		return binary.AppendVarint(bytes, v.Int()), true
	case v.CanUint():
		return binary.AppendUvarint(bytes, v.Uint()), true
	case v.CanFloat():
		return binary.AppendUvarint(bytes, math.Float64bits(v.Float())), true
	case kind == reflect.String:
		return append(binary.AppendUvarint(bytes, uint64(v.Len())), v.String()...), true
	case kind == reflect.Struct:
		ok = true
		for i, n := 0, v.NumField(); ok && i < n; i++ {
			bytes, ok = appendValue(bytes, v.Field(i))
		}
	case kind == reflect.Slice || kind == reflect.Array:
		bytes, ok = binary.AppendUvarint(bytes, uint64(v.Len())), true
		for i := 0; ok && i < v.Len(); i++ {
			bytes, ok = appendValue(bytes, v.Index(i))
		}
	}
	return bytes, ok
}
