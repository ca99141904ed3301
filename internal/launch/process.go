package launch

import (
	"cmp"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// outputDelay bounds the wait for output from children that a process has left behind.
	outputDelay  = time.Second
	pollInterval = 10 * time.Millisecond
)

// Command says how to start a [Process].
type Command struct {
	// Args holds the program, and then its arguments.
	Args []string
	// Env is the whole environment. If it is nil, the process has this one's.
	Env []string
	// Stdout and Stderr may be nil. Standard input is empty.
	Stdout, Stderr io.Writer
}

// Process is a child that leads a process group, and the group dies with this process. A terminal's
// Ctrl-C does not reach it, and signals sent through its methods reach its own children too.
type Process struct {
	command *exec.Cmd
	done    chan struct{}

	mu       sync.Mutex
	deadline time.Time // when End's grace runs out; zero before End
	gone     bool      // the group's id may belong to a stranger by now
}

// StartProcess returns once the program is running.
func StartProcess(c Command) (*Process, error) {
	line, err := newLifeline()
	if err != nil {
		return nil, err
	}
	command := exec.Command(c.Args[0], c.Args[1:]...)
	command.Env, command.Stdout, command.Stderr = c.Env, c.Stdout, c.Stderr
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	command.WaitDelay = outputDelay
	p := &Process{command: command, done: make(chan struct{})}
	started := make(chan error)
	go func() {
		// Pdeathsig covers the time until the lifeline is tied. It fires when the thread that forked
		// ends, so no other goroutine may have this one.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer line.release()
		if err := command.Start(); err != nil {
			started <- err
			return
		}
		_ = line.tie(p.PID()) // where a sandbox refuses it, Pdeathsig remains
		started <- nil
		p.wait()
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// wait also ends the rest of the group if the process was killed or told to end. Otherwise the
// program under a shell script would live on as a second holder of the rank.
func (p *Process) wait() {
	defer close(p.done)
	_ = p.command.Wait() // ProcessState tells the rest
	p.mu.Lock()
	deadline := p.deadline
	p.mu.Unlock()
	for time.Now().Before(deadline) && p.Signal(0) == nil {
		time.Sleep(pollInterval)
	}
	if !deadline.IsZero() || p.waitStatus().Signaled() {
		_ = p.Signal(syscall.SIGKILL)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.gone = true
}

// PID returns the id of the process, and of its group.
func (p *Process) PID() int { return p.command.Process.Pid }

// Signal sends signal to the process and its group.
func (p *Process) Signal(signal syscall.Signal) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.gone {
		return os.ErrProcessDone
	}
	return syscall.Kill(-p.PID(), signal)
}

// End sends signal now and SIGKILL after grace, and does not wait. Only the first call counts.
func (p *Process) End(signal syscall.Signal, grace time.Duration) {
	p.mu.Lock()
	first := p.deadline.IsZero()
	if first {
		p.deadline = time.Now().Add(grace)
	}
	p.mu.Unlock()
	if !first {
		return
	}
	_ = p.Signal(signal)
	_ = p.Signal(syscall.SIGCONT) // a stopped process handles no signal
	go func() {
		select {
		case <-p.done:
		case <-time.After(grace):
			_ = p.Signal(syscall.SIGKILL)
		}
	}()
}

// Wait returns the exit status as a shell gives it: 128 plus the signal, if one ended the process.
func (p *Process) Wait() int {
	<-p.done
	if status := p.waitStatus(); status.Signaled() {
		return 128 + int(status.Signal())
	}
	return p.command.ProcessState.ExitCode()
}

// Fate waits for the process, and completes a sentence about it, as in "was killed by SIGSEGV".
func (p *Process) Fate() string {
	<-p.done
	if status := p.waitStatus(); status.Signaled() {
		return "was killed by " + signalName(status.Signal())
	}
	return "exited with status " + strconv.Itoa(p.Wait())
}

func (p *Process) waitStatus() syscall.WaitStatus {
	return p.command.ProcessState.Sys().(syscall.WaitStatus)
}

func (p *Process) isStopped() bool {
	var info unix.Siginfo
	err := unix.Waitid(unix.P_PID, p.PID(), &info, unix.WSTOPPED|unix.WNOHANG|unix.WNOWAIT, nil)
	return err == nil && info.Signo != 0
}

func signalName(signal syscall.Signal) string {
	return cmp.Or(unix.SignalName(signal), signal.String())
}
