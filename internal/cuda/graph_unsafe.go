package cuda

import (
	"errors"
	"unsafe"
)

var (
	cuStreamGetCaptureInfo      = declare("cuStreamGetCaptureInfo_v2")
	cuStreamBeginCapture        = declare("cuStreamBeginCapture_v2")
	cuStreamEndCapture          = declare("cuStreamEndCapture")
	cuGraphInstantiateWithFlags = declare("cuGraphInstantiateWithFlags")
	cuGraphDestroy              = declare("cuGraphDestroy")
	cuGraphLaunch               = declare("cuGraphLaunch")
	cuGraphExecDestroy          = declare("cuGraphExecDestroy")
)

// captureRelaxed is the one mode in which a capture may end on another thread than it began on.
const captureRelaxed = 2

// CaptureID returns a number for the capture that the stream is part of, or 0 if there is none.
func (s Stream) CaptureID() (uint64, error) {
	var info struct {
		status uint32
		id     uint64
	}
	err := s.Device.enqueue(cuStreamGetCaptureInfo, s.Handle,
		uintptr(unsafe.Pointer(&info.status)), uintptr(unsafe.Pointer(&info.id)), 0, 0, 0)
	if info.status == 0 {
		return 0, err
	}
	return info.id + 1, err
}

// Graph is captured work that is ready to launch.
type Graph struct {
	device *Device
	handle uintptr
}

// Capture records the work that enqueue puts on the stream, without running it.
func (s Stream) Capture(enqueue func() error) (Graph, error) {
	d := s.Device
	if err := d.enqueue(cuStreamBeginCapture, s.Handle, captureRelaxed); err != nil {
		return Graph{}, err
	}
	var captured uintptr
	err := errors.Join(enqueue(), d.enqueue(cuStreamEndCapture, s.Handle, uintptr(unsafe.Pointer(&captured))))
	g := Graph{device: d}
	if err == nil {
		err = d.call(cuGraphInstantiateWithFlags, uintptr(unsafe.Pointer(&g.handle)), captured, 0)
	}
	if captured != 0 {
		err = errors.Join(err, d.call(cuGraphDestroy, captured))
	}
	return g, err
}

// Replay puts the graph's work on the stream.
func (s Stream) Replay(g Graph) error { return s.Device.enqueue(cuGraphLaunch, g.handle, s.Handle) }

// Destroy frees the graph once its launches have finished.
func (g Graph) Destroy() error {
	if g.handle == 0 {
		return nil
	}
	return g.device.call(cuGraphExecDestroy, g.handle)
}
