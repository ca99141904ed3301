package pg

import (
	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/tensor"
)

// Split cuts data, which has the given number of rows, into one part for each of g's ranks.
// Part r has counts[r] rows. With no counts, the parts are equal.
func Split[D tensor.Data](g *Group, data D, rows int, counts []int) ([]tensor.View, error) {
	whole, size := tensor.ViewOf(data), g.Size()
	switch {
	case rows < 0 || whole.Len() != whole.Len()/max(rows, 1)*rows:
		return nil, fault.Argument("split: %s is not %d rows", whole, rows)
	case len(counts) == 0 && rows%size != 0:
		return nil, fault.Argument("split: the shape has %d rows, which do not divide among %d ranks", rows, size)
	case len(counts) != 0 && (len(counts) <= g.Rank() || len(counts) > g.Capacity()):
		return nil, fault.Argument("split: there are %d split sizes, but the group has %d ranks", len(counts), size)
	case len(counts) != 0:
		size = len(counts)
	}
	parts, width, row := make([]tensor.View, 0, size), whole.Len()/max(rows, 1), 0
	for rank := range size {
		count := rows / size
		if len(counts) != 0 {
			count = counts[rank]
		}
		if count < 0 || count > rows-row {
			break
		}
		parts = append(parts, whole.Slice(row*width, (row+count)*width))
		row += count
	}
	if len(parts) != size || row != rows {
		return nil, fault.Argument("split: the split sizes %v do not add up to the shape's %d rows", counts, rows)
	}
	return parts, nil
}
