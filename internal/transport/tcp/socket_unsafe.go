package tcp

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// vectors is the most pieces in one system call.
const vectors = 64

// transfer is a readv or writev that neither blocks nor raises SIGPIPE. It skips the scheduler, and allocates nothing.
func transfer(call uintptr, fd int, pieces [][]byte) (int, unix.Errno) {
	var iov [vectors]unix.Iovec
	pieces = pieces[:min(len(pieces), vectors)]
	for i, piece := range pieces {
		iov[i].Base = unsafe.SliceData(piece)
		iov[i].SetLen(len(piece))
	}
	message := unix.Msghdr{Iov: &iov[0]}
	message.SetIovlen(len(pieces))
	count, _, errno := unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&message)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	return int(count), errno
}
