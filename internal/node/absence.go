package node

import (
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/mooncake-go/mooncake/internal/fault"
)

// notice says why its sender takes no further part in a team. Where other ranks are to blame it
// names them, so that every rank reports the same culprit.
type notice struct {
	Cause    string
	Blamed   []int         `json:",omitempty"`
	TimedOut time.Duration `json:",omitempty"`
	// Done says that the sender did not leave in the middle of a call, as far as it knows.
	Done bool `json:",omitempty"`
}

var processEnded = notice{Cause: "its process ended or left the job", Done: true}

func noticeOf(err error) notice {
	if lost, ok := errors.AsType[*fault.LostError](err); ok {
		return notice{Cause: lost.Cause, Blamed: lost.Ranks}
	}
	if late, ok := errors.AsType[*fault.TimeoutError](err); ok && len(late.Ranks) > 0 {
		return notice{Blamed: late.Ranks, TimedOut: late.After}
	}
	switch {
	case errors.Is(err, fault.ErrClosed):
		return notice{Cause: "it closed the group", Done: true}
	case errors.Is(err, fault.ErrAborted):
		return notice{Cause: "it aborted the group"}
	}
	const maxCauseBytes = 1024
	cause := "it gave up a call: " + err.Error()
	return notice{Cause: cause[:min(len(cause), maxCauseBytes)]}
}

func (n notice) asError(sender int) error {
	switch {
	case n.TimedOut != 0:
		return &fault.TimeoutError{Ranks: n.Blamed, After: n.TimedOut}
	case n.Blamed != nil:
		return &fault.LostError{Ranks: n.Blamed, Cause: n.Cause}
	}
	return &fault.LostError{Ranks: []int{sender}, Cause: n.Cause}
}

// Absent returns nil while a peer takes part in the team, and then the error of a call that needs
// it. Whatever the peer signalled before it left is visible by then, so look again before failing.
func (t *Team) Absent(rank int) error { return loadError(t.absent[rank].Load()) }

// Err returns why this rank takes no further part in the team, or nil.
func (t *Team) Err() error { return loadError(t.failure.Load()) }

// Begin returns what keeps a new collective from starting. That includes a peer's having given up
// a call, which may be this one: its signals stand, and must not let this rank alone succeed.
func (t *Team) Begin() error {
	if err := loadError(t.givenUp.Load()); err != nil {
		return t.Abandon(err)
	}
	return t.Err()
}

func loadError(err *error) error {
	if err == nil {
		return nil
	}
	return *err
}

// Abandon ends this rank's part in the team, and tells its peers so that none waits for it.
// It returns the first reason that was given.
func (t *Team) Abandon(reason error) error {
	if !t.failure.CompareAndSwap(nil, &reason) {
		return t.Err()
	}
	n := t.node
	n.mu.Lock()
	t.alert()
	n.announce()
	peers := slices.Clone(t.peers)
	n.mu.Unlock()
	if !errors.Is(reason, fault.ErrClosed) {
		n.log.Info("abandoned a group", zap.String("name", t.name), zap.Error(reason))
	}
	told := noticeOf(reason)
	for _, to := range peers {
		if to.link != nil {
			n.post(to.link, message{Team: to.team, Notice: &told, Hello: &hello{Name: t.name, Team: t.id}}, nil)
		}
	}
	return reason
}

// Watch calls alert, now and whenever Err, Absent or Timeout changes, until stop returns.
// It runs under the node's lock, and so must not block or change the team.
func (t *Team) Watch(alert func()) (stop func()) {
	return t.node.enlist(t.watchers, alert, alert)
}

// Patrol calls check every few milliseconds. One call may still be running when stop returns.
func (t *Team) Patrol(check func()) (stop func()) {
	return t.node.enlist(t.node.patrols, check, func() {})
}

func (n *Node) enlist(set map[*func()]struct{}, callback, first func()) (stop func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	set[&callback] = struct{}{}
	first()
	return func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(set, &callback)
	}
}

// retract takes back a hello, so that it cannot open a later team of the same name.
// It and the functions below are called under the node's mu.
func (n *Node) retract(l *link, taken hello, why notice) {
	queue := slices.DeleteFunc(l.hellos[taken.Name], func(h hello) bool { return h.Team == taken.Team })
	if l.hellos[taken.Name] = queue; len(queue) == 0 {
		delete(l.hellos, taken.Name)
	}
	for _, t := range n.teams {
		if t.name == taken.Name && slices.Contains(t.peers, peer{l, taken.Team}) {
			t.markAbsent(l.rank, why)
		}
	}
}

func (t *Team) markAbsent(jobRank int, why notice) {
	if rank := slices.Index(t.jobRanks, jobRank); rank >= 0 {
		err := why.asError(rank)
		if !why.Done {
			t.givenUp.CompareAndSwap(nil, &err)
		}
		if t.absent[rank].CompareAndSwap(nil, &err) {
			t.alert()
		}
	}
}

func (t *Team) alert() {
	for watcher := range t.watchers {
		(*watcher)()
	}
}

// lostLink returns the error for a member that went without greeting this rank.
func (t *Team) lostLink() error {
	for _, other := range t.view.Others {
		if err := t.Absent(other); err != nil && t.peers[other].team == 0 {
			if l := t.node.links[t.jobRanks[other]]; len(l.hellos[t.name]) == 0 {
				return err
			}
		}
	}
	return nil
}
