package soak

import (
	"fmt"
	"maps"
	"slices"

	"github.com/mooncake-go/mooncake/internal/soak/rank"
)

// keptSteps is far more than the others make while a rank is frozen.
const keptSteps = 50_000

// history holds the first account of each recent call, by step.
type history map[int][]account

type account struct {
	rank.Call
	witness int
}

// add compares a call with what others have said of it, the dead and the evicted included.
func (h history) add(witness int, call rank.Call) (isNew bool, _ error) {
	for _, first := range h[call.Step] {
		if first.Place == call.Place && first.Call != call {
			return false, fmt.Errorf("it saw %+v, but rank %d saw %+v", call, first.witness, first.Call)
		} else if first.Place == call.Place {
			return false, nil
		}
	}
	delete(h, call.Step-keptSteps)
	h[call.Step] = append(h[call.Step], account{call, witness})
	return true, nil
}

func (s *Summary) count(call rank.Call) {
	s.Steps = max(s.Steps, call.Step)
	if s.Calls[call.Name]++; call.Lost != 0 {
		s.Losses[call.Name]++
	}
}

// checkGrowth compares the medians of the second and the last quarter. In the first, pages are still being touched.
func checkGrowth(footprints []rank.Footprint) (early, late rank.Footprint, err error) {
	quarter := len(footprints) / 4
	if quarter == 0 {
		return nil, nil, fmt.Errorf("%d episodes are too few to show growth", len(footprints))
	}
	early, late = medians(footprints[quarter:2*quarter]), medians(footprints[len(footprints)-quarter:])
	for _, resource := range slices.Sorted(maps.Keys(late)) {
		if late[resource] > early[resource]+rank.Slack[resource] {
			return early, late, fmt.Errorf("the elder's %s grew from %d to %d", resource, early[resource], late[resource])
		}
	}
	return early, late, nil
}

func medians(footprints []rank.Footprint) rank.Footprint {
	medians := rank.Footprint{}
	for resource := range footprints[0] {
		var values []int
		for _, footprint := range footprints {
			values = append(values, footprint[resource])
		}
		slices.Sort(values)
		medians[resource] = values[len(values)/2]
	}
	return medians
}
