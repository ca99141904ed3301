package membership

import "slices"

// told is what a follower last told its leader.
type told struct {
	leader *peer
	Findings
	// stale says that its wishes must be sent again.
	stale bool
}

// handle takes a message from a member or a joiner that has not ended.
func (m *Machine) handle(sender *peer, message Message) {
	sender.alive(m.now)
	m.heed(message.Findings)
	switch message.Verb {
	case Collect:
		sender.summons = &message.Ballot
		if !m.self.resident {
			m.promise(sender)
		}
	case Propose:
		if m.submit(sender, message.Ballot) {
			m.hold(message.Entries, message.Ballot)
			m.tell(sender, Message{Verb: Accept, Ballot: message.Ballot})
		}
	case Refuse:
		if m.lead != nil && m.lead.ballot.before(message.Ballot) {
			m.promised, m.lead = message.Ballot, nil
		}
	case Promise, Accept:
		m.record(sender, message)
		m.answered(sender, message)
	case Report:
		m.record(sender, message)
	}
}

// record keeps a member's wishes, whoever leads at the moment.
func (m *Machine) record(sender *peer, message Message) {
	if !sender.resident {
		return
	}
	sender.broken, sender.Evictions = message.Broken, slices.Clone(message.Evictions)
	m.noteEvictions(sender)
	// A post that is pending at this index has lost to no note, and apply drops it when it does.
	// So no topic needs remembering.
	if message.Applied == m.applied {
		sender.Posts = slices.Clone(message.Posts)
	}
}

// submit promises to refuse what comes before the ballot, or refuses the ballot itself.
func (m *Machine) submit(leader *peer, ballot Ballot) bool {
	if ballot.before(m.promised) {
		m.send(leader.Member, Message{Verb: Refuse, Ballot: m.promised})
		return false
	}
	m.promised, m.lead = ballot, nil
	return true
}

func (m *Machine) promise(leader *peer) {
	ballot := *leader.summons
	leader.summons = nil
	if m.submit(leader, ballot) {
		m.tell(leader, Message{Verb: Promise, Ballot: ballot, Entries: m.held, HeldAt: m.heldAt})
	}
}

// follow answers the leader's Collect and tells it the news. The Collect of a higher rank waits, so
// that two which cannot hear each other do not outbid each other for ever.
func (m *Machine) follow(leader *peer) {
	// The leader tells a frozen member from a broken link by who else hears it.
	undecided := func(p *peer) bool { return p.accused && !m.lost(p) }
	if leader.summons != nil && !slices.ContainsFunc(m.view, undecided) {
		m.promise(leader)
	}
	now, was := m.findings(m.view), m.told
	m.told.Findings = now
	if leader != was.leader || was.stale || adds(now.Ended, was.Ended) || adds(now.Silent, was.Silent) || adds(now.Broken, was.Broken) {
		m.tell(leader, Message{Verb: Report})
	}
}

// tell sends a message with this member's findings and wishes.
func (m *Machine) tell(leader *peer, message Message) {
	if m.self.resident {
		message.Findings = m.findings(m.view)
		message.Wishes = Wishes{slices.Clone(m.self.Evictions), slices.Clone(m.self.Posts)}
		m.told = told{leader: leader, Findings: message.Findings}
	}
	m.send(leader.Member, message)
}

// adds reports whether now has an element that was lacks. Both are in the order of ranks.
func adds[T comparable](now, was []T) bool {
	for _, element := range now {
		at := slices.Index(was, element)
		if at < 0 {
			return true
		}
		was = was[at+1:]
	}
	return false
}
