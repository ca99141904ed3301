package ep_test

import (
	"testing"

	"github.com/mooncake-go/mooncake/internal/ranktest"
	"github.com/mooncake-go/mooncake/tensor"
)

func TestRandomLayersAcrossHosts(t *testing.T) {
	network := ranktest.Network{Hosts: []int{0, 0, 1, 2}}
	launch := func(t *testing.T, _ int, body func(*ranktest.Rank)) { network.Launch(t, body) }
	onRanks(t, launch, len(network.Hosts), tensor.Host, func(r *rank) { randomCalls(r, 4) })
}

func TestOverANetwork(t *testing.T) {
	ranktest.OverEachNetwork(t, map[string]func(*testing.T){
		"random layers": func(t *testing.T) {
			onRanks(t, ranktest.Processes, 2, tensor.Host, func(r *rank) { randomCalls(r, 3) })
		},
		"two in flight": TestTwoCallsInFlight,
		"disagreements": TestRanksThatDisagree,
		"a kill":        TestAKillBetweenDispatchAndCombineIsReportedOnceWithoutAMask,
		"an exit":       TestARankThatLeavesAfterItsCallsFailsNoneOfThem,
		"updates":       TestUpdatesFollowDeactivationsAndReturns,
	})
}
