package main

// #include <stddef.h>
// extern char** environ;
// static char* variable_at(size_t i) { return environ ? environ[i] : NULL; }
import "C"

import (
	"os"
	"strings"
)

// refreshEnvironment brings in what the program has changed of this library's variables. Go's own
// copy is of the environment that the process was started with.
func refreshEnvironment() {
	present := map[string]string{}
	for i := C.size_t(0); C.variable_at(i) != nil; i++ {
		name, value, _ := strings.Cut(C.GoString(C.variable_at(i)), "=")
		present[name] = value
	}
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if _, kept := present[name]; isOwnVariable(name) && !kept {
			_ = os.Unsetenv(name)
		}
	}
	for name, value := range present {
		if isOwnVariable(name) && os.Getenv(name) != value {
			_ = os.Setenv(name, value)
		}
	}
}

func isOwnVariable(name string) bool {
	return strings.HasPrefix(name, "MOONCAKE_") || strings.HasPrefix(name, "MC_") || name == "MASTER_ADDR"
}
