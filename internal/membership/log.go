package membership

import "slices"

const (
	evicted = "evicted: "
	// formerLimit is how many evicted members are remembered, to refuse their knocks and tell them why.
	formerLimit = 1024
)

// catchUp applies what the sender of the message has applied.
func (m *Machine) catchUp(message Message) {
	switch {
	case message.Base != nil:
		if !m.self.resident && message.Applied >= m.applied {
			m.applied, m.former = message.Applied, slices.Clone(message.Base.Former)
			m.hold(m.held, m.heldAt)
			m.install(message.Base.View)
		}
	case message.Applied > m.applied+uint64(len(m.held)):
		m.leave("the job went on without it")
	case message.Applied > m.applied:
		// Another leader has been at work, so this one must collect again.
		m.lead = nil
		m.apply(int(message.Applied - m.applied))
	}
}

// hold accepts those of the entries that are not applied yet.
func (m *Machine) hold(entries []Entry, ballot Ballot) {
	for len(entries) > 0 && entries[0].Index <= m.applied {
		entries = entries[1:]
	}
	m.held, m.heldAt = entries, ballot
	for _, entry := range entries {
		if entry.Kind == Admit {
			m.track(entry.Subject)
		}
	}
}

// apply applies the first count held entries.
func (m *Machine) apply(count int) {
	before, why := len(m.entries), ""
	for _, entry := range m.held[:count] {
		m.view, m.applied = m.after(m.view, entry), entry.Index
		subject := m.peers[entry.Subject.ID]
		switch {
		case entry.Kind == Note:
			for _, p := range m.view {
				p.Posts = slices.DeleteFunc(p.Posts, on(entry.Topic))
			}
		case entry.Kind == Admit:
			subject.resident, subject.Since = true, entry.Index
			m.forgetGuests()
		case subject == m.self:
			why = evicted + entry.Cause
		default:
			m.dismiss(subject, entry.Cause)
		}
		if m.self.resident {
			m.entries = append(m.entries, entry)
		}
	}
	m.held = slices.Clone(m.held[count:])
	m.reviewEvictions()
	// The leader ignores posts that were sent at an earlier index.
	m.told.stale = m.told.stale || len(m.self.Posts) > 0
	if why != "" {
		m.entries = m.entries[:before]
		m.leave(why)
	}
}

// dismiss forgets an evicted member. Everyone tells it, so whoever goes on without it has told it.
func (m *Machine) dismiss(p *peer, cause string) {
	delete(m.peers, p.ID)
	p.resident = false
	m.former = append(m.former[max(0, len(m.former)+1-formerLimit):], Departure{p.Member, cause})
	m.broadcast([]*peer{p}, Message{Verb: Gone, Cause: cause})
}

// turnAway tells who that it was evicted, if it was.
func (m *Machine) turnAway(who Member) bool {
	if m.peers[who.ID] != nil && m.peers[who.ID].resident {
		return false
	}
	at := slices.IndexFunc(m.former, is(who.ID))
	if at >= 0 {
		m.send(who, Message{Verb: Gone, Cause: m.former[at].Cause})
	}
	return at >= 0
}

// reviewEvictions drops the wishes whose author or subject has gone.
func (m *Machine) reviewEvictions() {
	for _, p := range m.view {
		p.unwanted = false
	}
	for _, p := range m.view {
		m.noteEvictions(p)
	}
}

func (m *Machine) noteEvictions(author *peer) {
	author.Evictions = slices.DeleteFunc(author.Evictions, func(d Departure) bool { return m.resident(d.ID) == nil })
	for _, wish := range author.Evictions {
		m.peers[wish.ID].unwanted = true
	}
}
