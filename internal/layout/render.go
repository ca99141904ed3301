// Package layout defines, once, the memory that Go and the kernels share. Render writes it for CUDA.
package layout

import (
	"fmt"
	"reflect"
	"regexp"
	"strings"
)

// Ptr is an address that a kernel sees as a T*.
type Ptr[T any] uint64

func (Ptr[T]) target() reflect.Type { return reflect.TypeFor[T]() }

// Section is the part of the layout that one family of kernels needs.
type Section struct {
	// Constants become "constexpr" values, with a k before each name.
	Constants []Constant
	// Structs holds a nil pointer to each struct, after those that it contains or points to.
	// Field names become snake_case.
	Structs []any
}

// Constant is a named integer.
type Constant struct {
	Name  string
	Value int
}

// Render returns the sections as CUDA source, which fails to compile if any offset differs from Go's.
func Render(sections ...Section) string {
	var out strings.Builder
	out.WriteString("#pragma once\n#include <cstddef>\n#include <cstdint>\n")
	for _, section := range sections {
		for _, c := range section.Constants {
			kind := "int"
			if c.Value != int(int32(c.Value)) {
				kind = "int64_t"
			}
			fmt.Fprintf(&out, "constexpr %s k%s = %d;\n", kind, c.Name, c.Value)
		}
		for _, pointer := range section.Structs {
			writeStruct(&out, reflect.TypeOf(pointer).Elem())
		}
	}
	return out.String()
}

var wordBoundary = regexp.MustCompile(`([a-z0-9])([A-Z])`)

func writeStruct(out *strings.Builder, t reflect.Type) {
	var checks strings.Builder
	fmt.Fprintf(out, "struct %s {\n", t.Name())
	for field := range t.Fields() {
		name := strings.ToLower(wordBoundary.ReplaceAllString(field.Name, "${1}_$2"))
		if name == "_" {
			name = fmt.Sprint("padding", field.Offset)
		}
		element, extents := field.Type, ""
		for ; element.Kind() == reflect.Array; element = element.Elem() {
			extents += fmt.Sprintf("[%d]", element.Len())
		}
		fmt.Fprintf(out, "  %s %s%s;\n", typeName(element), name, extents)
		fmt.Fprintf(&checks, "static_assert(offsetof(%s, %s) == %d);\n", t.Name(), name, field.Offset)
	}
	fmt.Fprintf(out, "};\n%sstatic_assert(sizeof(%s) == %d);\n", &checks, t.Name(), t.Size())
}

func typeName(t reflect.Type) string {
	if pointer, ok := reflect.Zero(t).Interface().(interface{ target() reflect.Type }); ok {
		return typeName(pointer.target()) + "*"
	}
	switch {
	case t.PkgPath() == "sync/atomic":
		return strings.ToLower(t.Name()) + "_t"
	case t.Kind() == reflect.Struct:
		return t.Name()
	case t.Kind() == reflect.Float32:
		return "float"
	case t.Kind() == reflect.Float64:
		return "double"
	case t.Kind() == reflect.Bool:
		return "bool"
	}
	return t.Kind().String() + "_t"
}
