package roster

// Mask is the membership that a rank's user sees. It follows the log only inside the user's own
// calls, and never goes back. It outlasts a rank's seats.
type Mask struct {
	// Manual keeps losses out of it until Sync.
	Manual bool
	shown  map[int]shown
	// Version counts its changes.
	Version uint64
}

type shown struct {
	since  uint64
	active bool
}

// Active reports whether a rank reads as active.
func (m *Mask) Active(rank int) bool { return m.shown[rank].active }

// Knows reports whether the user has been shown this seat, or a later one of its rank.
func (m *Mask) Knows(seat Seat) bool { return m.shown[seat.Rank].since >= seat.Since }

func (m *Mask) show(seat Seat, active bool) {
	last, known := m.shown[seat.Rank]
	if !known || last.since < seat.Since || (last.since == seat.Since && last.active && !active) {
		m.set(seat, active)
	}
}

func (m *Mask) set(seat Seat, active bool) {
	if m.shown == nil {
		m.shown = map[int]shown{}
	}
	if m.Active(seat.Rank) != active {
		m.Version++
	}
	m.shown[seat.Rank] = shown{seat.Since, active}
}

func (m *Mask) reset() {
	clear(m.shown)
	m.Version++
}

// Show brings one rank of the user's mask up to the log, ahead of the calls.
func (r *Roster) Show(rank int) {
	if seat, seated := r.Seats[rank]; seated {
		r.mask.show(seat, r.Active(rank) || (r.KeepLost && !r.Gone[rank].Dismissed))
	}
}

// Sync is Show for every rank.
func (r *Roster) Sync() {
	for rank := range r.Seats {
		r.Show(rank)
	}
}

// ShowLoss takes a seat that a send or receive has lost out of the user's mask, if calls do that.
func (r *Roster) ShowLoss(seat Seat) {
	if !r.KeepLost && !r.mask.Manual {
		r.mask.show(seat, false)
	}
}

// ShowDepartures takes the ranks that deactivated themselves out of the user's mask.
func (r *Roster) ShowDepartures() {
	for _, absence := range r.Gone {
		if absence.Own {
			r.mask.show(absence.Seat, false)
		}
	}
}
