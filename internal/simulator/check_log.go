package simulator

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/mooncake-go/mooncake/internal/membership"
)

// record is the one true log, as the first to apply each entry had it.
type record struct {
	founders int
	log      []membership.Entry
	// view is that after the whole log, and views[i] that before the entry at i.
	view  []membership.Resident
	views [][]membership.Resident
	posts map[post]posted

	messages int
	// hops is the longest chain of messages that led to the applying of an entry.
	hops int
}

type post struct {
	author membership.Member
	topic  string
}

type posted struct {
	body string
	at   uint64
}

func (r *record) viewAt(index uint64) []membership.Resident {
	if index < uint64(len(r.views)) {
		return r.views[index]
	}
	return r.view
}

func (r *record) resident(who membership.Member) bool {
	return slices.ContainsFunc(r.view, func(resident membership.Resident) bool { return resident.Member == who })
}

func (p *process) post(topic string, body []byte) {
	w := p.world
	if w.record.posts == nil {
		w.record.posts = map[post]posted{}
	}
	if !p.machine.Posting(topic) {
		w.record.posts[post{p.Member, topic}] = posted{string(body), p.machine.Index()}
	}
	if !slices.Contains(p.topics, topic) {
		p.topics = append(p.topics, topic)
	}
	p.machine.Post(w.now, topic, body)
}

// checkApplied checks that everyone applies the same log, and has the same view at the same index.
func (w *world) checkApplied(p *process, entries []membership.Entry) {
	r := &w.record
	for _, entry := range entries {
		if w.trace != nil {
			w.log("%v applies %s", p, describe(entry))
		}
		if p.applied == 0 && !p.founder() {
			if entry.Kind != membership.Admit || entry.Subject != p.Member {
				w.fail("the first entry of %v is %+v", p, entry)
			}
		} else if entry.Index != p.applied+1 {
			w.fail("%v applies entry %d after entry %d", p, entry.Index, p.applied)
		}
		p.applied, r.hops = entry.Index, max(r.hops, p.hops)
		w.checkEntry(p, entry)
	}
	if len(entries) > 0 && p.machine.Out() == "" {
		if view := p.machine.View(); p.machine.Index() != p.applied || !slices.Equal(view, r.viewAt(p.applied)) {
			w.fail("two views in one epoch: %v has %v at %d, and the log gives %v", p, view, p.machine.Index(), r.viewAt(p.applied))
		}
	}
}

func describe(entry membership.Entry) string {
	switch entry.Kind {
	case membership.Evict:
		return fmt.Sprintf("%d: evict rank %d: %s", entry.Index, entry.Subject.Rank, entry.Cause)
	case membership.Admit:
		return fmt.Sprintf("%d: admit rank %d", entry.Index, entry.Subject.Rank)
	}
	return fmt.Sprintf("%d: rank %d on %s: %s", entry.Index, entry.Author.Rank, entry.Topic, entry.Body)
}

// checkAnnounced records what a process has told others to apply, as it may not live to do so itself.
// A leader that evicts itself applies nothing of its last proposal.
func (w *world) checkAnnounced(p *process, message membership.Message) {
	for _, entries := range [][]membership.Entry{p.unapplied, p.proposed} {
		for _, entry := range entries {
			if entry.Index <= message.Applied && entry.Index == uint64(len(w.record.log))+1 {
				w.checkEntry(p, entry)
			}
		}
	}
	if message.Verb == membership.Propose {
		p.proposed = message.Entries
	}
}

func (w *world) checkEntry(p *process, entry membership.Entry) {
	r := &w.record
	if entry.Index <= uint64(len(r.log)) {
		if first := &r.log[entry.Index-1]; !reflect.DeepEqual(&entry, first) {
			w.fail("two live groups: %v applies %s, where another applied %s", p, describe(entry), describe(*first))
		}
		return
	}
	if entry.Index != uint64(len(r.log))+1 {
		w.fail("%v applies entry %d of a log of %d", p, entry.Index, len(r.log))
	}
	view := slices.Clone(r.view)
	at, taken := slices.BinarySearchFunc(view, entry.Subject.Rank, func(r membership.Resident, rank int) int { return r.Rank - rank })
	switch entry.Kind {
	case membership.Evict:
		if !r.resident(entry.Subject) || entry.Cause == "" {
			w.fail("a bad eviction: %+v", entry)
		}
		view = slices.Delete(view, at, at+1)
	case membership.Admit:
		if taken || slices.ContainsFunc(r.log, func(e membership.Entry) bool { return e.Subject == entry.Subject }) {
			w.fail("a bad admission: %+v", entry)
		}
		view = slices.Insert(view, at, membership.Resident{Member: entry.Subject, Since: entry.Index})
	case membership.Note:
		w.checkNote(entry)
	}
	r.log, r.views, r.view = append(r.log, entry), append(r.views, r.view), view
}

func (w *world) checkNote(note membership.Entry) {
	r := &w.record
	posted, ok := r.posts[post{note.Author, note.Topic}]
	if !ok || posted.body != string(note.Body) || !r.resident(note.Author) {
		w.fail("a note that no member has pending: %+v", note)
	}
	for _, entry := range r.log[posted.at:] {
		if entry.Kind == membership.Note && entry.Topic == note.Topic {
			w.fail("a note that lost its compare-and-swap: %+v was posted at %d, before %+v", note, posted.at, entry)
		}
	}
}

// unsettled says what should not last once the faults have stopped.
func (w *world) unsettled() string {
	r := &w.record
	alive := slices.ContainsFunc(w.processes, (*process).member)
	for _, p := range w.processes {
		switch {
		case p.member() && p.applied != uint64(len(r.log)) || p.member() && !r.resident(p.Member):
			return fmt.Sprintf("%v is at entry %d of %d", p, p.applied, len(r.log))
		case p.member() && slices.ContainsFunc(p.topics, p.machine.Posting):
			return fmt.Sprintf("%v has a post pending", p)
		case alive && r.resident(p.Member) && !p.member():
			return fmt.Sprintf("%v is still in the view", p)
		case p.member() && p.everParted && slices.ContainsFunc(w.processes, func(q *process) bool { return q.member() && p.parted(q) }):
			return fmt.Sprintf("%v has a broken link", p)
		case alive && w.admissible(p):
			return fmt.Sprintf("%v is not admitted", p)
		}
	}
	return ""
}

func (w *world) admissible(p *process) bool {
	hinders := func(r membership.Resident) bool { return r.Rank == p.Rank || p.parted(w.byID[r.ID]) }
	return p.running() && !p.member() && p.machine.Out() == "" && !slices.ContainsFunc(w.record.view, hinders)
}
