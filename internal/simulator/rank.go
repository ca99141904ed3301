package simulator

import (
	"cmp"
	"encoding/json"
	"slices"
	"time"

	"github.com/mooncake-go/mooncake/internal/collective"
	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/membership"
	"github.com/mooncake-go/mooncake/internal/roster"
)

const topic = "team"

// rank joins a machine, a roster and a Host as node.Team does. It outlasts evictions, like a real process.
type rank struct {
	*team
	thread
	number  int
	process *process
	// pace is the most that its thread usually takes from one step to the next, and lag to wake.
	pace, lag time.Duration
	host      *collective.Host
	window    *[collective.HostWindowBytes]byte

	// seat is the present one, or that for which it waits as a candidate.
	seat              roster.Seat
	seated, candidate bool
	roster            *roster.Roster
	mask              roster.Mask
	err               error
	unfenced          []roster.Seat
	offers            map[roster.Seat][]byte
	inbox             []notice
	// news counts what may have changed a ruling, and newsSeen is that count at the last one.
	news, newsSeen int

	progress
	// timeouts counts the calls ahead that the log has failed already.
	timeouts int
	// finished says that the call has reached Finish.
	finished bool
}

// progress is a place in the script. A team that is founded anew begins it again, with verdicts of its own.
type progress struct {
	call     int
	verdicts []*verdict
}

// identity is a seat as it is known before its activation.
func identity(seat roster.Seat) roster.Seat {
	seat.Since = 0
	return seat
}

func (r *rank) raiseFence(seat roster.Seat) { r.fences[identity(seat)] = true }

func (r *rank) fenceDismissed() {
	for _, seat := range r.unfenced {
		r.raiseFence(seat)
	}
	r.unfenced = nil
}

func (r *rank) fenced() error {
	if !r.fences[identity(r.seat)] && !r.ousted[r.seat.Member] {
		return nil
	}
	return cmp.Or[error](r.err, &fault.InactiveError{Cause: "its peers have gone on without it"})
}

func (r *rank) posting() bool { return r.process.machine.Posting(topic) }

func (r *rank) post(note roster.Note) {
	body, _ := json.Marshal(note)
	r.log("%v posts %s", r.process, body)
	r.process.post(topic, body)
	r.process.drain()
}

func (r *rank) consult(use func(*roster.Roster, bool, *roster.Note)) {
	var note roster.Note
	view := r.roster.View(roster.Host)
	r.newsSeen = r.news
	if use(r.roster, r.posting(), &note); r.roster.View(roster.Host) != view {
		r.fenceDismissed()
	}
	if note.Drop != nil || note.Redo != nil {
		r.post(note)
	}
	if note.Redo != nil {
		r.askedForRedo()
	}
}

// apply follows the log, and then the notices that have waited for it.
func (r *rank) apply(entries []membership.Entry) {
	for _, entry := range entries {
		switch entry.Kind {
		case membership.Evict:
			r.ousted[entry.Subject] = true
			r.follow(func() { r.roster.Evict(entry.Subject, entry.Cause, entry.Index) })
		case membership.Note:
			r.applyNote(entry)
		}
		r.tell()
	}
	if r.process.machine.Out() != "" {
		r.reincarnate()
		return
	}
	r.deliver()
}

func (r *rank) applyNote(entry membership.Entry) {
	var note roster.Note
	if entry.Topic != topic || json.Unmarshal(entry.Body, &note) != nil {
		return
	}
	if r.candidate && note.Change != nil {
		present := func(member membership.Member) bool {
			return slices.ContainsFunc(r.record.viewAt(entry.Index), func(in membership.Resident) bool { return in.Member == member })
		}
		if joined := roster.Join(r.seat, note.Change, entry.Index, present, &r.mask); joined != nil {
			r.progress, r.timeouts = r.starts[entry.Author], 0
			r.sit(joined)
		}
		return
	}
	r.follow(func() {
		base := r.roster.Base
		if r.roster.Apply(entry.Author, note, entry.Index); r.roster.Base != base && note.Redo != nil && note.Redo[0].Late != nil {
			r.timeouts++
		}
	})
}

func (r *rank) sit(account *roster.Roster) {
	r.roster, r.seat, r.seated, r.candidate, r.err, r.unfenced = account, account.Own(), true, false, nil, nil
	r.offers = map[roster.Seat][]byte{identity(r.seat): r.window[:]}
	r.follow(func() {})
}

func (r *rank) follow(step func()) {
	if !r.seated {
		return
	}
	step()
	for _, event := range r.roster.Events() {
		switch {
		case event.Cause == "":
			r.fenceDismissed()
			r.welcome(event.Seat)
		case event.Dismissed:
			r.unfenced = append(r.unfenced, event.Seat)
		default:
			r.raiseFence(event.Seat)
		}
	}
	if cause, absent := r.roster.Absence(r.seat); absent {
		// One that was dismissed may still finish a call that has all it needs.
		if r.seated, r.err = false, error(&fault.InactiveError{Cause: cause}); !r.roster.Gone[r.number].Dismissed {
			r.raiseFence(r.seat)
		}
	}
	r.tell()
}

func (r *rank) tell() {
	r.news++
	r.alert()
}

func (r *rank) unseat(reason error) {
	r.raiseFence(r.seat)
	r.seated, r.candidate, r.err = false, false, cmp.Or(r.err, reason)
	r.tell()
}

// reincarnate follows the end of the machine. The process becomes another member, and knocks.
func (r *rank) reincarnate() {
	old := r.process
	r.unseat(&fault.InactiveError{Cause: old.machine.Out()})
	r.crash(old)
	r.process, r.inbox = r.join(r.number), nil
	old.rank, r.process.rank = nil, r
}
