package rdma

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/mooncake-go/mooncake/internal/logging"
	"github.com/mooncake-go/mooncake/internal/verbs"
)

// NICs is the ports that a process uses. Two ends pair theirs in order: first with first, and so on.
type NICs struct {
	log     *zap.Logger
	devices []*verbs.Device
	ports   []*verbs.Port
}

// Open takes the first mostNICs usable ports of those that filter names, as "mlx5_0" or "mlx5_0:1", or
// of all if it is empty. If there is none, the error wraps verbs.ErrNoDevice and gives the reasons.
func Open(filter []string) (_ *NICs, err error) {
	if len(filter) == 0 {
		if filter, err = verbs.DeviceNames(); err != nil {
			return nil, fmt.Errorf("mooncake: %w", err)
		}
		slices.Sort(filter)
	}
	n := &NICs{}
	if n.log, err = logging.FromEnv(); err != nil {
		return nil, err
	}
	for _, name := range filter {
		if failure := n.add(name); errors.Is(failure, verbs.ErrNoDevice) {
			return nil, fmt.Errorf("mooncake: %w", failure)
		} else if failure != nil {
			err = errors.Join(err, failure)
		}
	}
	if len(n.ports) == 0 {
		n.Close()
		return nil, fmt.Errorf("mooncake: %w: %w", verbs.ErrNoDevice, err)
	}
	return n, nil
}

// add returns why it passed over the ports that it did.
func (n *NICs) add(name string) error {
	deviceName, _, _ := strings.Cut(name, ":")
	device, err := verbs.Open(deviceName)
	if err != nil {
		return err
	}
	n.devices = append(n.devices, device)
	ports, err := device.Ports()
	ports = slices.DeleteFunc(ports, func(port *verbs.Port) bool { return name != deviceName && name != port.String() })
	if len(ports) == 0 && err == nil {
		return fmt.Errorf("%s: no such port", name)
	}
	for _, port := range ports {
		unusable := port.Check()
		if err = errors.Join(err, unusable); unusable == nil && len(n.ports) < mostNICs {
			n.ports = append(n.ports, port)
		}
	}
	return err
}

// Close follows the closing of all paths.
func (n *NICs) Close() {
	for _, device := range n.devices {
		device.Close()
	}
	*n = NICs{}
}
