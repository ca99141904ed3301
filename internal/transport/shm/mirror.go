package shm

import (
	"slices"

	"github.com/mooncake-go/mooncake/internal/transport"
)

// route is the path to a peer that has a mirror of this rank's window.
type route struct {
	rank int
	transport.Path
}

// Mirrored reports whether a peer that has been reached sees only what is put to it.
func (w *Window) Mirrored(peer int) bool { return w.peers[peer].mirrored }

// HasMirrors reports whether any peer is Mirrored.
func (w *Window) HasMirrors() bool { return w.routes.Load() != nil }

func (w *Window) reroute() {
	var routes []route
	for rank, p := range w.peers {
		if p.mirrored {
			routes = append(routes, route{rank, p.region.Path})
		}
	}
	if w.routes.Store(nil); routes != nil {
		w.routes.Store(&routes)
	}
}

// Put says that a peer will read a range of this rank's window after its next signal. The range stays
// as it is until the peer has. For a peer that maps the window it does nothing.
func (w *Window) Put(peer, offset, length int) {
	if p := &w.peers[peer]; p.mirrored && p.region.Target != 0 {
		p.region.Path.Put(p.region.Target, offset, w.memory[w.team.Rank()][offset:][:length])
	}
}

// Forward signals the present value of one of this rank's flags to a peer that does not map it.
func (w *Window) Forward(peer, offset int) {
	if p := &w.peers[peer]; p.mirrored && p.region.Target != 0 {
		p.region.Path.Signal(p.region.Target, offset, w.Flag(w.team.Rank(), offset).Load())
	}
}

// Detach lets ranges that were put change before the peers have read them.
func (w *Window) Detach() {
	if routes := w.routes.Load(); routes != nil {
		for _, r := range *routes {
			r.Detach(w.own.Memory)
		}
	}
}

// Poll lands what mirrored peers have sent, and reports whether anything moved. Pause does it too.
func (w *Window) Poll() (moved bool) {
	if routes := w.routes.Load(); routes != nil {
		for _, r := range *routes {
			moved = r.Poll() || moved
		}
	}
	return moved
}

// watching has what a peer sends land in the background while sleep runs.
func (w *Window) watching(peer int, sleep func()) {
	var routes []route
	if all := w.routes.Load(); all != nil {
		routes = *all
	}
	if at := slices.IndexFunc(routes, func(r route) bool { return r.rank == peer }); peer != AnyRank {
		routes = routes[max(at, 0) : at+1]
	}
	for _, r := range routes {
		r.Watch()
	}
	sleep()
	for _, r := range routes {
		r.Unwatch()
	}
}
