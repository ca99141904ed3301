package memfd

import (
	"fmt"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	ownerDied  = 0x40000000
	hasWaiters = 0x80000000
)

// Life is a robust futex that one thread holds for as long as its process takes part. The kernel
// marks it as soon as that thread dies. A socket says so only once the process's memory has been
// freed, and never while a forked child keeps it open.
type Life struct {
	head struct {
		first, futexOffset, pending uintptr
	}
	entry uintptr
	owner atomic.Uint32
}

// Hold takes the life on a thread of its own, until release is called or the process dies.
func (l *Life) Hold() (release func(), err error) {
	held, stop, stopped := make(chan unix.Errno), make(chan struct{}), make(chan struct{})
	go func() {
		// The thread is never unlocked, so it ends with the goroutine: its C library's own list is gone.
		runtime.LockOSThread()
		l.head.first = uintptr(unsafe.Pointer(&l.entry))
		l.head.futexOffset = unsafe.Offsetof(l.owner) - unsafe.Offsetof(l.entry)
		l.entry = uintptr(unsafe.Pointer(&l.head))
		l.owner.Store(uint32(unix.Gettid()))
		_, _, errno := unix.RawSyscall(unix.SYS_SET_ROBUST_LIST, l.entry, unsafe.Sizeof(l.head), 0)
		held <- errno
		if errno != 0 {
			return
		}
		<-stop
		_, _, _ = unix.RawSyscall(unix.SYS_SET_ROBUST_LIST, 0, unsafe.Sizeof(l.head), 0)
		l.owner.Store(ownerDied)
		l.Disturb()
		close(stopped)
	}()
	if errno := <-held; errno != 0 {
		return nil, fmt.Errorf("mooncake: set_robust_list: %w", errno)
	}
	return func() { close(stop); <-stopped }, nil
}

// Ended reports whether the holder has died or released the life.
func (l *Life) Ended() bool { return l.owner.Load()&ownerDied != 0 }

// Vigil returns a function that sleeps until the life ends, for at most limit. That function does not
// touch the memory, which may be unmapped meanwhile. A death wakes one sleeper only.
func (l *Life) Vigil() (sleep func(limit time.Duration)) {
	// Taking a field's address reads the memory, to check for nil.
	owner := &l.owner
	value := owner.Or(hasWaiters) | hasWaiters
	return func(limit time.Duration) {
		if value&ownerDied == 0 {
			Sleep(owner, value, limit)
		}
	}
}

// Disturb ends every vigil early.
func (l *Life) Disturb() { Wake(&l.owner) }
