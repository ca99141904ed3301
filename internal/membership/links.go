package membership

import (
	"cmp"
	"slices"
)

const brokenLinks = "its links to other ranks broke"

func (m *Machine) unsurveyed(p *peer) bool { return m.silent(p) && !p.surveyed }

// needsSurvey reports whether there is a silence or a broken link that the leader has not looked into.
func (m *Machine) needsSurvey() bool {
	stays := func(id uint64) bool {
		p := m.resident(id)
		return p != nil && p != m.self && !m.lost(p) && !slices.ContainsFunc(m.lead.severed, is(id))
	}
	return slices.ContainsFunc(m.view, func(p *peer) bool {
		return m.unsurveyed(p) || slices.ContainsFunc(p.broken, stays) && stays(p.ID)
	})
}

// sever chooses who must go so that no broken link is left among those that somebody hears: again
// and again the one with the most broken links, else the higher rank. Those that the leader cannot
// hear are left out of the result, as they are evicted for their silence.
func (m *Machine) sever(r *round) (severed []Departure) {
	links, gone := m.brokenLinks(r)
	for {
		degree, involved := map[*peer]int{}, view{}
		for _, l := range links {
			degree[l.a]++
			degree[l.b]++
			if l.lasting {
				involved = append(involved, l.a, l.b)
			}
		}
		// The leader stays if the rest could not go on without it.
		if !m.view.majority(func(p *peer) bool { return p != m.self && !gone[p] }) {
			degree[m.self] = 0
		}
		if len(involved) == 0 {
			return severed
		}
		worst := slices.MaxFunc(involved, func(a, b *peer) int { return cmp.Or(degree[a]-degree[b], a.Rank-b.Rank) })
		if !m.lost(worst) {
			severed = append(severed, Departure{worst.Member, brokenLinks})
		}
		gone[worst] = true
		links = slices.DeleteFunc(links, func(l link) bool { return l.a == worst || l.b == worst })
	}
}

// link joins two members of which one does not hear the other. Only a lasting one evicts.
type link struct {
	a, b    *peer
	lasting bool
}

// brokenLinks returns each broken link once, but for those of the members that are gone: ended, or
// heard by nobody.
func (m *Machine) brokenLinks(r *round) (links []link, gone map[*peer]bool) {
	own := m.findings(m.view)
	r.answers[m.self].Findings = Findings{Silent: own.Silent, Broken: own.Silent}
	witnesses := slices.DeleteFunc(slices.Clone(m.view), m.lost)
	deaf := map[uint64]int{}
	for _, p := range witnesses {
		for _, id := range r.answers[p].Silent {
			deaf[id]++
		}
	}
	gone = map[*peer]bool{}
	for _, p := range m.view {
		gone[p] = p.ended || deaf[p.ID] == len(witnesses)
	}
	seen := map[[2]int]int{}
	for _, a := range witnesses {
		for _, id := range r.answers[a].Silent {
			b := m.resident(id)
			if b == nil || gone[b] {
				continue
			}
			pair := [2]int{min(a.Rank, b.Rank), max(a.Rank, b.Rank)}
			if _, ok := seen[pair]; !ok {
				seen[pair], links = len(links), append(links, link{a: a, b: b})
			}
			if slices.Contains(r.answers[a].Broken, id) && b != m.self {
				links[seen[pair]].lasting = true
			}
		}
	}
	return links, gone
}
