package rdma

import (
	"os"
	"slices"

	"github.com/mooncake-go/mooncake/internal/verbs"
)

// extentBytes is the unit in which memory is registered, and in which puts are dealt out to the lanes.
const extentBytes = 256 << 10

var pageBytes = uint64(os.Getpagesize())

// sources is the registered memory that puts have read from, by its address over extentBytes.
type sources map[uint64][]source

type source struct {
	from, to uint64
	region   *verbs.Region
	// kept keeps the garbage collector from replacing pinned pages, if they are Go's.
	kept []byte
}

// find returns data, which lies in one extent of the address space, as a NIC knows it.
func (s sources) find(domain *verbs.Domain, data []byte) (verbs.Piece, error) {
	address := verbs.AddressOf(data)
	extent := address / extentBytes
	at := slices.IndexFunc(s[extent], func(known source) bool { return known.from <= address && address+uint64(len(data)) <= known.to })
	if at < 0 {
		// Only the pages of the slice, up to its capacity, are known to be of the same mapping.
		from := address / pageBytes * pageBytes
		to := min((address+uint64(cap(data))+pageBytes-1)/pageBytes*pageBytes, (extent+1)*extentBytes)
		region, err := domain.Register(from, int(to-from), from, verbs.Local)
		if err != nil {
			return verbs.Piece{}, err
		}
		at, s[extent] = len(s[extent]), append(s[extent], source{from, to, region, data})
	}
	return verbs.Piece{Address: address, Length: uint32(len(data)), LocalKey: s[extent][at].region.LocalKey}, nil
}

// drop deregisters all that overlaps a range of addresses.
func (s sources) drop(from, to uint64) {
	for extent, known := range s {
		s[extent] = slices.DeleteFunc(known, func(old source) bool {
			overlaps := old.from < to && from < old.to
			if overlaps {
				old.region.Close()
			}
			return overlaps
		})
		if len(s[extent]) == 0 {
			delete(s, extent)
		}
	}
}
