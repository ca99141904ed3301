package membership

import (
	"bytes"
	"fmt"
	"slices"
)

// collect starts a new ballot. It also surveys who else finds the silent members silent.
func (m *Machine) collect() {
	lead := &leadership{ballot: Ballot{Round: m.promised.Round + 1, Leader: m.self.ID}}
	if m.lead != nil {
		lead.knocks = m.lead.knocks
	}
	m.lead = lead
	for _, p := range m.view {
		p.surveyed = m.silent(p)
	}
	m.ask(m.view, Message{Verb: Collect, Findings: m.findings(m.view)})
}

// succeed ends a round of Collect.
func (m *Machine) succeed(r *round) bool {
	latest := r.answers[m.self]
	for _, p := range r.asked {
		if answer := r.answers[p]; answer != nil && latest.HeldAt.before(answer.HeldAt) {
			latest = answer
		}
	}
	// A joiner may be a member already, and then its answer counts.
	unasked := slices.DeleteFunc(m.joiners(latest.Entries), func(p *peer) bool { return slices.Contains(r.asked, p) })
	if len(unasked) > 0 {
		r.asked = append(r.asked, unasked...)
		m.broadcast(unasked, r.question)
		return true
	}
	// The answers are of no use if members have fallen silent or come back since the question.
	if slices.ContainsFunc(m.view, func(p *peer) bool { return m.unsurveyed(p) || !m.lost(p) && !r.answeredBy(p) }) {
		m.collect()
		return true
	}
	kept := m.possiblyCommitted(latest.Entries, r)
	if !m.throughout(kept, view.quorum, r.answeredBy) {
		if m.settling > 0 {
			// A message that gives the true reason may be waiting.
			return false
		}
		m.leave(m.noQuorum(r))
		return true
	}
	severed := m.sever(r)
	if slices.ContainsFunc(severed, is(m.self.ID)) {
		// It cannot have its eviction accepted by those that it cannot reach, so it just goes.
		if len(m.findings(m.view).Broken) == 0 {
			return false
		}
		m.leave(evicted + brokenLinks)
		return true
	}
	m.lead.round, m.lead.kept, m.lead.severed = nil, kept, severed
	return true
}

// possiblyCommitted returns the longest start of the entries that is held by all who answered and
// are in the view that it leads to.
func (m *Machine) possiblyCommitted(entries []Entry, r *round) []Entry {
	agreed := make(map[*peer]int, len(r.answers))
	for p, answer := range r.answers {
		for agreed[p] < min(len(entries), len(answer.Entries)) && same(entries[agreed[p]], answer.Entries[agreed[p]]) {
			agreed[p]++
		}
	}
	longest, v := 0, m.view
	for i, entry := range entries {
		v = m.after(v, entry)
		if !slices.ContainsFunc(v, func(p *peer) bool { return r.answeredBy(p) && agreed[p] <= i }) {
			longest = i + 1
		}
	}
	return entries[:longest]
}

func same(a, b Entry) bool {
	return a.Kind == b.Kind && a.Author == b.Author && a.Subject == b.Subject && a.Topic == b.Topic && bytes.Equal(a.Body, b.Body)
}

func (m *Machine) noQuorum(r *round) string {
	var ranks []int
	for _, p := range r.asked {
		if !r.answeredBy(p) && !p.trusted {
			ranks = append(ranks, p.Rank)
		}
	}
	return fmt.Sprintf("no quorum: ranks %v of %d went silent, and may have gone on as the job", ranks, len(m.view))
}
