// Command mooncake builds the GPU kernels and benchmarks the library.
package main

import (
	"context"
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
	root.AddCommand(kernelsCommand())
	root.AddCommand(benchCommands()...)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := root.ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
