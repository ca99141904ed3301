package bench

import (
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
)

//go:embed mpi/rank.c
var mpiSource []byte

var errNoOpenMPI = errors.New("no Open MPI on PATH (mpicc and mpirun)")

// compileMPIRank returns the program, which it puts in folder.
func compileMPIRank(ctx context.Context, folder string) (string, error) {
	version, _ := exec.CommandContext(ctx, "mpirun", "--version").Output()
	if _, err := exec.LookPath("mpicc"); err != nil || !bytes.Contains(version, []byte("Open MPI")) {
		return "", errNoOpenMPI
	}
	program := filepath.Join(folder, "mpi-rank")
	compile := exec.CommandContext(ctx, "mpicc", "-O2", "-o", program, "-x", "c", "-")
	compile.Stdin = bytes.NewReader(mpiSource)
	if output, err := compile.CombinedOutput(); err != nil {
		return "", fmt.Errorf("mpicc failed (OMPI_CC names its compiler, and --no-peer does without): %s",
			strings.Join(strings.Fields(string(output)), " "))
	}
	return program, nil
}

// mpiLaunch suits Open MPI 4 and 5. It counts CPUs as the other side does, and leaves binding to us.
func mpiLaunch(path string, ranks int, overTCP bool) program {
	yield, transports := "0", "self,vader"
	if overTCP {
		transports = "self,tcp"
	}
	if ranks > runtime.NumCPU() {
		yield = "1"
	}
	return program{
		args: []string{
			"mpirun", "-n", strconv.Itoa(ranks), "--oversubscribe", "--bind-to", "none", "--allow-run-as-root",
			"--mca", "pml", "ob1", "--mca", "btl", transports, "--mca", "btl_tcp_if_include", "lo",
			"--mca", "mpi_yield_when_idle", yield, path,
		},
	}
}
