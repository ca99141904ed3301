// Command interop lets tests in another language drive package rendezvous.
//
//	interop serve         serves on a free loopback port, prints it, and stops at the end of input
//	interop call ADDRESS  makes one client call per line of input, and prints each outcome
//	interop launch        joins the job in the environment, and reads a greeting from every rank
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/mooncake-go/mooncake/rendezvous"
)

const runTimeout = time.Minute

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), runTimeout)
	defer cancel()
	switch {
	case len(args) == 1 && args[0] == "serve":
		return serve()
	case len(args) == 2 && args[0] == "call":
		return callAll(ctx, args[1])
	case len(args) == 1 && args[0] == "launch":
		return greet(ctx)
	default:
		return errors.New("usage: interop serve | call ADDRESS | launch")
	}
}

func serve() error {
	server, err := rendezvous.Listen("127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(server.Addr().(*net.TCPAddr).Port)
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, server.Close())
}

func greet(ctx context.Context) (err error) {
	launch, err := rendezvous.FromEnv(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, launch.Close()) }()

	own := fmt.Appendf(nil, "go%d", launch.Rank)
	if err := launch.Store.Set(ctx, fmt.Sprint("greeting/", launch.Rank), own); err != nil {
		return err
	}
	greetings := make([][]byte, launch.Size)
	for rank := range greetings {
		if greetings[rank], err = launch.Store.Get(ctx, fmt.Sprint("greeting/", rank)); err != nil {
			return err
		}
	}
	fmt.Printf("rank %d read %s\n", launch.Rank, greetings)
	return nil
}
