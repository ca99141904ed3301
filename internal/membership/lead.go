package membership

import (
	"fmt"
	"slices"
)

// leadership is the state of a leader. It ends whenever another may have led.
type leadership struct {
	ballot Ballot
	// round is nil while no answer is awaited.
	round *round
	// kept are entries that an earlier leader may have committed. Every proposal starts with them.
	kept []Entry
	// severed are live members that must go because of their broken links.
	severed []Departure
	knocks  []knock
}

type knock struct {
	joiner *peer
	// linked is sorted.
	linked []uint64
}

// round is a Collect or a Propose with its answers. It is over when all have answered or are lost,
// so that whatever happens meanwhile goes into one batch.
type round struct {
	question Message
	asked    []*peer
	// done counts those at the start of asked that need no more waiting for.
	done    int
	answers map[*peer]*Message
}

func (r *round) answeredBy(p *peer) bool { return r.answers[p] != nil }

func (m *Machine) ask(peers []*peer, question Message) {
	m.promised, question.Ballot = m.lead.ballot, m.lead.ballot
	own := &Message{Entries: m.held, HeldAt: m.heldAt}
	m.lead.round = &round{question: question, asked: slices.Clone(peers), answers: map[*peer]*Message{m.self: own}}
	m.broadcast(peers, question)
}

func (m *Machine) answered(sender *peer, answer Message) {
	if m.lead != nil && m.lead.round != nil && answer.Ballot == m.lead.ballot {
		m.lead.round.answers[sender] = &answer
	}
}

// direct takes the leader's next step, and reports whether there was one.
func (m *Machine) direct() bool {
	if m.lead == nil {
		m.collect()
		return true
	}
	r := m.lead.round
	if r == nil {
		return m.propose()
	}
	for ; r.done < len(r.asked); r.done++ {
		if p := r.asked[r.done]; !r.answeredBy(p) && !m.lost(p) {
			return false
		}
	}
	if r.question.Verb == Collect {
		return m.succeed(r)
	}
	return m.commit(r)
}

// propose starts a round if there is something to log.
func (m *Machine) propose() bool {
	if m.needsSurvey() {
		m.collect()
		return true
	}
	b := m.plan()
	reachable := func(p *peer) bool { return !m.lost(p) }
	switch {
	case len(b.entries) == 0:
		return false
	case len(b.view) == 0:
		last := slices.IndexFunc(b.entries, func(e Entry) bool { return e.Kind == Evict && e.Subject == m.self.Member })
		m.leave(evicted + b.entries[last].Cause)
	case !m.throughout(m.lead.kept, view.quorum, reachable):
		// Another member may have applied a view in which they are one.
		m.collect()
	default:
		m.lead.ballot.Turn++
		everyone := slices.Concat(m.view, m.joiners(b.entries))
		// An acceptor that knows of a crash ignores what the crashed one has proposed meanwhile.
		question := Message{Verb: Propose, Entries: b.entries, Findings: Findings{Ended: m.findings(everyone).Ended}}
		m.ask(slices.DeleteFunc(everyone, m.lost), question)
	}
	return true
}

// commit ends a round of Propose. If it fell short, the next proposal replaces it.
func (m *Machine) commit(r *round) bool {
	entries, next := r.question.Entries, m.view
	for _, entry := range entries {
		next = m.after(next, entry)
	}
	missing := func(p *peer) bool { return !r.answeredBy(p) }
	if slices.ContainsFunc(next, missing) || !m.throughout(m.lead.kept, view.quorum, r.answeredBy) {
		m.lead.round = nil
		return true
	}
	if m.settling > 0 && !m.throughout(m.lead.kept, view.majority, r.answeredBy) {
		return false
	}
	// The leader accepts last. Until then its word shows a successor that nothing was committed.
	m.hold(entries, m.lead.ballot)
	m.lead.round, m.lead.kept, m.lead.severed = nil, nil, nil
	m.apply(len(entries))
	if m.out == "" {
		m.broadcast(m.view, Message{Verb: Commit})
	}
	return true
}

func (m *Machine) joiners(entries []Entry) (joiners []*peer) {
	for _, entry := range entries {
		if entry.Kind == Admit {
			joiners = append(joiners, m.track(entry.Subject))
		}
	}
	return joiners
}

// batch is a proposal in the making, with the view that it leads to.
type batch struct {
	entries []Entry
	view    view
}

// plan returns all that there is to log: evictions, then admissions, then notes.
func (m *Machine) plan() batch {
	b := batch{view: m.view}
	add := func(entry Entry) {
		entry.Index = m.applied + uint64(len(b.entries)) + 1
		b.entries, b.view = append(b.entries, entry), m.after(b.view, entry)
	}
	evict := func(author *peer, d Departure) {
		if p := m.peers[d.ID]; p != nil && b.view.has(p) {
			add(Entry{Kind: Evict, Author: author.Member, Subject: d.Member, Cause: d.Cause})
		}
	}
	for _, entry := range m.lead.kept {
		add(entry)
	}
	for _, p := range b.view {
		if m.lost(p) {
			evict(m.self, Departure{p.Member, m.causeOfLoss(p)})
		}
	}
	for _, d := range m.lead.severed {
		evict(m.self, d)
	}
	for _, author := range b.view {
		for _, wish := range author.Evictions {
			if b.view.has(author) {
				evict(author, wish)
			}
		}
	}
	for _, k := range m.lead.knocks {
		if b.view.has(m.self) && m.admissible(k, b) {
			add(Entry{Kind: Admit, Author: m.self.Member, Subject: k.joiner.Member})
		}
	}
	m.lead.knocks = nil
	for _, author := range b.view {
		for _, post := range author.Posts {
			if !slices.ContainsFunc(b.entries, func(e Entry) bool { return e.Kind == Note && e.Topic == post.Topic }) {
				add(Entry{Kind: Note, Author: author.Member, Topic: post.Topic, Body: post.Body})
			}
		}
	}
	return b
}

func (m *Machine) admissible(k knock, b batch) bool {
	_, taken := b.view.find(k.joiner.Rank)
	unlinked := func(p *peer) bool {
		_, linked := slices.BinarySearch(k.linked, p.ID)
		return !linked
	}
	again := slices.ContainsFunc(m.former, is(k.joiner.ID)) ||
		slices.ContainsFunc(b.entries, func(e Entry) bool { return e.Subject == k.joiner.Member })
	return !taken && !again && !m.lost(k.joiner) && !slices.ContainsFunc(b.view, unlinked)
}

func (m *Machine) causeOfLoss(p *peer) string {
	if p.ended {
		return p.cause
	}
	for _, author := range m.view {
		if at := slices.IndexFunc(author.Evictions, is(p.ID)); at >= 0 {
			return author.Evictions[at].Cause
		}
	}
	return fmt.Sprintf("it was silent for %d ms", m.quiet(p).Milliseconds())
}
