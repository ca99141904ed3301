// Command mooncake launches jobs, serves their store, builds the GPU kernels and benchmarks the library.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"

	"github.com/spf13/cobra"
)

func main() {
	root := &cobra.Command{
		Use:           "mooncake",
		Short:         "Collective communication and expert parallelism",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(runCommand(), storeCommand(), kernelsCommand())
	root.AddCommand(benchCommands()...)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := root.ExecuteContext(ctx)
	stop()
	if status, isReported := errors.AsType[exitStatus](err); isReported {
		os.Exit(int(status))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
