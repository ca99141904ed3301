package main

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/mooncake-go/mooncake/rendezvous"
)

// patience only turns a hang into a failure.
const patience = time.Minute

// TestMain makes the test binary the command, and also a rank that uses nothing but the store.
func TestMain(m *testing.M) {
	switch {
	case len(os.Args) < 2 || strings.HasPrefix(os.Args[1], "-"):
		m.Run()
	case os.Args[1] == "test-rank":
		status, err := testRank()
		if err != nil {
			panic(err)
		}
		os.Exit(int(status[0]))
	default:
		main()
	}
}

// testRank reports its place, and returns the exit status that appears under "exit/<pid>".
func testRank() ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	place, err := rendezvous.FromEnv(ctx)
	if err != nil {
		return nil, err
	}
	fmt.Printf("up %d/%d replacement=%v pid=%d store=%s:%s\n",
		place.Rank, place.Size, place.Replacement, os.Getpid(), os.Getenv("MASTER_ADDR"), os.Getenv("MASTER_PORT"))
	return place.Store.Get(ctx, fmt.Sprint("exit/", os.Getpid()))
}

func mooncake(t *testing.T, args ...string) *exec.Cmd {
	command := exec.CommandContext(t.Context(), os.Args[0], args...)
	command.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	return command
}

// A running command has both its outputs, and those of its descendants, in one pipe.
type running struct {
	*exec.Cmd
	t       *testing.T
	scanner *bufio.Scanner
	lines   []string
}

func start(t *testing.T, command *exec.Cmd) *running {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { _ = reader.Close() })
	command.Stdout, command.Stderr = writer, writer
	require.NoError(t, command.Start())
	require.NoError(t, writer.Close())
	require.NoError(t, reader.SetReadDeadline(time.Now().Add(patience)))
	return &running{Cmd: command, t: t, scanner: bufio.NewScanner(reader)}
}

func (r *running) read() bool {
	more := r.scanner.Scan()
	require.NoError(r.t, r.scanner.Err(), r.lines)
	if more {
		r.lines = append(r.lines, r.scanner.Text())
	}
	return more
}

// expect takes the first line that matches out of the output, and returns its groups.
func (r *running) expect(format string, args ...any) []string {
	r.t.Helper()
	pattern := regexp.MustCompile(fmt.Sprintf(format, args...))
	for {
		if i := slices.IndexFunc(r.lines, pattern.MatchString); i >= 0 {
			groups := pattern.FindStringSubmatch(r.lines[i])
			r.lines = slices.Delete(r.lines, i, i+1)
			return groups[1:]
		}
		require.True(r.t, r.read(), "no line matches %s in %q", pattern, r.lines)
	}
}

// finish returns the output that expect has not taken. The pipe ends only when no descendant is left.
func (r *running) finish(status int) string {
	r.t.Helper()
	for r.read() {
	}
	_ = r.Wait()
	require.Equal(r.t, status, r.ProcessState.ExitCode(), r.lines)
	return strings.Join(r.lines, "\n")
}

func (r *running) signal(signal syscall.Signal) { require.NoError(r.t, r.Process.Signal(signal)) }

// A member is a process that runs testRank.
type member struct {
	t     *testing.T
	pid   int
	store string
}

func (r *running) rank(number int, isReplacement bool) member {
	r.t.Helper()
	groups := r.expect(`^up %d/\d+ replacement=%v pid=(\d+) store=(.*)`, number, isReplacement)
	pid, err := strconv.Atoi(groups[0])
	require.NoError(r.t, err)
	return member{r.t, pid, groups[1]}
}

func (r member) signal(signal syscall.Signal) { require.NoError(r.t, syscall.Kill(r.pid, signal)) }

func (r member) exit(status byte) {
	client, err := rendezvous.Dial(r.t.Context(), r.store)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = client.Close() })
	// The job's store may end with this rank, before it has confirmed the key. The rank's exit does.
	_ = client.Set(r.t.Context(), fmt.Sprint("attempt_0/exit/", r.pid), []byte{status})
}
