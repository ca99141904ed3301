package launch

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// A lifeline has the kernel kill a whole process group when this process dies. Pdeathsig reaches
// only a child, and so misses the program under a shell script or `go run`.
//
// It is a pipe that only this process holds. When one end closes, the other signals its owner: the
// owner is the group, and the signal is SIGKILL. Both ends are armed, as either may close first.
type lifeline [2]int

func newLifeline() (line lifeline, err error) {
	err = unix.Pipe2(line[:], unix.O_CLOEXEC)
	return line, os.NewSyscallError("pipe2", err)
}

func (l lifeline) tie(group int) error {
	return os.NewSyscallError("fcntl", errors.Join(
		l.set(unix.F_SETSIG, int(unix.SIGKILL)), l.set(unix.F_SETOWN, -group), l.set(unix.F_SETFL, unix.O_ASYNC)))
}

// release closes the pipe, and kills nobody.
func (l lifeline) release() {
	_ = l.set(unix.F_SETFL, 0)
	for _, end := range l {
		_ = unix.Close(end)
	}
}

func (l lifeline) set(command, value int) error {
	for _, end := range l {
		if _, err := unix.FcntlInt(uintptr(end), command, value); err != nil {
			return err
		}
	}
	return nil
}
