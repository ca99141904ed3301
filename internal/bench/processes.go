package bench

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/mooncake-go/mooncake/internal/bench/wire"
	"github.com/mooncake-go/mooncake/internal/launch"
)

// exitGrace is how long ranks get to exit by themselves. Killing one can harm others under MPS.
const exitGrace = 5 * time.Second

// team is a set of ranks.
type team interface {
	Ask(ctx context.Context, requests []wire.Request) ([]wire.Reply, error)
	Close()
}

// processes is a team with a process for each rank.
type processes struct {
	conns    []*wire.Conn
	pids     []int
	versions map[string]string
	started  []*launch.Process
}

// A program starts one rank or several, with its additions to the environment.
type program struct{ args, env []string }

func startProcesses(ctx context.Context, size int, programs []program, output io.Writer) (*processes, error) {
	p := &processes{conns: make([]*wire.Conn, size), pids: make([]int, size), versions: map[string]string{}}
	var err error
	if p.started, err = p.admit(ctx, size, programs, output); err != nil {
		p.end()
		p.Close()
		return nil, err
	}
	return p, nil
}

// replace kills a rank that has a program of its own, and starts another in its place.
func (p *processes) replace(ctx context.Context, rank int, replacement program, output io.Writer) error {
	_ = p.started[rank].Signal(syscall.SIGKILL)
	p.started[rank].Wait()
	_ = p.conns[rank].Close()
	started, err := p.admit(ctx, 1, []program{replacement}, output)
	copy(p.started[rank:], started)
	return err
}

// admit starts programs, and waits for so many ranks. It returns what it has started, also with an error.
func (p *processes) admit(ctx context.Context, ranks int, programs []program, output io.Writer) (started []*launch.Process, _ error) {
	folder, err := os.MkdirTemp("", "mooncake-bench-")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(folder) }()
	socket := filepath.Join(folder, "socket")
	listener, err := (&net.ListenConfig{}).Listen(ctx, "unix", socket)
	if err != nil {
		return nil, err
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	context.AfterFunc(ctx, func() { _ = listener.Close() })

	for _, l := range programs {
		env := slices.Concat(os.Environ(), l.env, []string{wire.SocketVariable + "=" + socket})
		process, err := launch.StartProcess(launch.Command{Args: l.args, Env: env, Stdout: output, Stderr: output})
		if err != nil {
			return started, err
		}
		started = append(started, process)
		go func() { fail(fmt.Errorf("%s %s before its ranks were ready", l.args[0], process.Fate())) }()
	}
	for range ranks {
		if err := p.accept(listener); err != nil {
			return started, cmp.Or(context.Cause(ctx), err)
		}
	}
	return started, nil
}

func (p *processes) accept(listener net.Listener) error {
	socket, err := listener.Accept()
	if err != nil {
		return err
	}
	conn, hello := wire.NewConn(socket), wire.Hello{}
	if err := conn.Receive(&hello, nil); err != nil {
		_ = conn.Close()
		return fmt.Errorf("a rank ended as it started: %w", err)
	}
	p.conns[hello.Rank], p.pids[hello.Rank] = conn, hello.PID
	maps.Copy(p.versions, hello.Versions)
	return nil
}

// bind confines all threads of each rank to one of the CPUs that this process may use. There are enough.
func (p *processes) bind() error {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return err
	}
	var cpus []int
	for cpu := 0; len(cpus) < allowed.Count(); cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	for rank, pid := range p.pids {
		var own unix.CPUSet
		own.Set(cpus[rank])
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		if err != nil {
			return err
		}
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			if err := unix.SchedSetaffinity(id, &own); err != nil && err != unix.ESRCH {
				return fmt.Errorf("--bind: %w", err)
			}
		}
	}
	return nil
}

// Ask gives each rank its request, unless that is empty. After an error the team can only be closed.
func (p *processes) Ask(ctx context.Context, requests []wire.Request) ([]wire.Reply, error) {
	replies := make([]wire.Reply, len(p.conns))
	exchanges, ctx := errgroup.WithContext(ctx)
	for rank, conn := range p.conns {
		if requests[rank].Do == "" {
			continue
		}
		exchanges.Go(func() error {
			defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
			reply := &replies[rank]
			err := conn.Send(requests[rank], requests[rank].Payload)
			if err == nil {
				err = conn.Receive(reply, &reply.Body)
			}
			switch {
			case err != nil:
				return fmt.Errorf("rank %d has ended: %w", rank, err)
			case reply.Error != "":
				return fmt.Errorf("rank %d: %s", rank, reply.Error)
			}
			return nil
		})
	}
	return replies, exchanges.Wait()
}

// Close returns once the processes have ended.
func (p *processes) Close() {
	for _, conn := range p.conns {
		if conn != nil {
			_ = conn.Close()
		}
	}
	defer time.AfterFunc(exitGrace, p.end).Stop()
	for _, process := range p.started {
		process.Wait()
	}
}

// end uses SIGTERM, which mpirun passes on.
func (p *processes) end() {
	for _, process := range p.started {
		process.End(syscall.SIGTERM, exitGrace)
	}
}
