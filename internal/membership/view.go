package membership

import "slices"

// view has members by rank. It is never changed in place.
type view []*peer

func (v view) find(rank int) (at int, taken bool) {
	return slices.BinarySearchFunc(v, rank, func(p *peer, rank int) int { return p.Rank - rank })
}

func (v view) has(p *peer) bool {
	at, taken := v.find(p.Rank)
	return taken && v[at] == p
}

func (v view) residents() []Resident {
	residents := make([]Resident, len(v))
	for i, p := range v {
		residents[i] = p.Resident
	}
	return residents
}

// majority reports whether more than half of v are in, or the half with its lowest rank.
func (v view) majority(in func(*peer) bool) bool {
	count := 0
	for _, p := range v {
		if in(p) {
			count++
		}
	}
	return 2*count > len(v) || 2*count == len(v) && count > 0 && in(v[0])
}

// quorum reports whether those that are in may speak for v: they are a majority, or all its survivors.
func (v view) quorum(in func(*peer) bool) bool {
	return v.majority(in) || !slices.ContainsFunc(v, func(p *peer) bool { return !in(p) && !p.trusted })
}

// after returns the view that the entry makes of v.
func (m *Machine) after(v view, entry Entry) view {
	at, _ := v.find(entry.Subject.Rank)
	switch entry.Kind {
	case Evict:
		return slices.Concat(v[:at], v[at+1:])
	case Admit:
		return slices.Concat(v[:at], view{m.track(entry.Subject)}, v[at:])
	default:
		return v
	}
}

// throughout reports whether those that are in pass the test in the applied view and after each of
// the entries. Any of these views may be the one from which another leader starts.
func (m *Machine) throughout(entries []Entry, test func(view, func(*peer) bool) bool, in func(*peer) bool) bool {
	v := m.view
	for _, entry := range entries {
		if entry.Kind != Note && !test(v, in) {
			return false
		}
		v = m.after(v, entry)
	}
	return test(v, in)
}

func (m *Machine) resident(id uint64) *peer {
	if p := m.peers[id]; p != nil && p.resident {
		return p
	}
	return nil
}

// track returns the record of a member, and starts one as a guest if there is none.
func (m *Machine) track(who Member) *peer {
	p := m.peers[who.ID]
	if p == nil {
		p = &peer{Resident: Resident{Member: who}, heard: m.now, quietSince: m.now}
		m.peers[who.ID] = p
		m.guests = append(m.guests, p)
	}
	return p
}

// install makes these the view.
func (m *Machine) install(residents []Resident) {
	previous := m.view
	m.view = make(view, len(residents))
	for i, resident := range residents {
		p := m.track(resident.Member)
		p.Resident, p.resident = resident, true
		m.view[i] = p
	}
	for _, p := range previous {
		if !m.view.has(p) {
			delete(m.peers, p.ID)
		}
	}
	m.forgetGuests()
}

// forgetGuests drops the guests that have become members, and those that never will.
func (m *Machine) forgetGuests() {
	busy := len(m.held) > 0 || m.lead != nil && m.lead.round != nil
	m.guests = slices.DeleteFunc(m.guests, func(p *peer) bool {
		expired := !p.resident && p != m.self && !busy && m.quiet(p) > guestMemory
		if expired {
			delete(m.peers, p.ID)
		}
		return expired || p.resident
	})
}
