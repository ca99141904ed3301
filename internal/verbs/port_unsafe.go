package verbs

import (
	"errors"
	"fmt"
	"unsafe"
)

var (
	ibvQueryDevice = declare("ibv_query_device")
	ibvQueryPort   = declare("ibv_query_port")
	ibvQueryGID    = declare("_ibv_query_gid_ex")
)

// Port is a port of a device, up or down.
type Port struct {
	Device *Device
	Number uint8
	// MessageBytes bounds one request.
	MessageBytes int
}

// Address is how a port is reached.
type Address struct {
	GID [16]byte
	LID uint16
	// MTU is from 1 (256 bytes) to 5 (4096).
	MTU uint8
	// Ethernet means RoCE, and not InfiniBand.
	Ethernet bool
	// NeedsGRH means that the port is known by its GID even in its subnet, as a virtual function may be.
	NeedsGRH bool
}

// globalTo reports whether packets between two ports need a global route header.
func (a Address) globalTo(peer Address) bool {
	const subnetPrefixBytes = 8
	return a.Ethernet || a.NeedsGRH || peer.NeedsGRH || [subnetPrefixBytes]byte(a.GID[:]) != [subnetPrefixBytes]byte(peer.GID[:])
}

// attachment is a port's place in the network. Any of it may change when the link goes down and up.
type attachment struct {
	address  Address
	gidIndex uint8
	settings
}

// Ports lists the device's ports.
func (d *Device) Ports() ([]*Port, error) {
	var device cDeviceAttr
	if err := ibvQueryDevice.call(addressOf(d.context), uintptr(unsafe.Pointer(&device))); err != nil {
		return nil, fmt.Errorf("%s: %w", d.Name, err)
	}
	ports := make([]*Port, device.ports)
	for i := range ports {
		ports[i] = &Port{Device: d, Number: uint8(i + 1)}
		attr, err := ports[i].query()
		if err != nil {
			return nil, fmt.Errorf("%v: %w", ports[i], err)
		}
		ports[i].MessageBytes = int(attr.messageBytes)
	}
	return ports, nil
}

func (p *Port) String() string { return fmt.Sprintf("%s:%d", p.Device.Name, p.Number) }

// Check says why the port can carry nothing now, if that is so.
func (p *Port) Check() error {
	if _, err := p.attachment(); err != nil {
		return fmt.Errorf("%v: %w", p, err)
	}
	return nil
}

func (p *Port) query() (attr cPortAttr, err error) {
	err = ibvQueryPort.call(addressOf(p.Device.context), uintptr(p.Number), uintptr(unsafe.Pointer(&attr)))
	return attr, err
}

func (p *Port) attachment() (a attachment, err error) {
	attr, err := p.query()
	if err != nil {
		return a, err
	}
	if attr.state != portActive {
		return a, errors.New("the port is not active")
	}
	if a.settings, err = readSettings(attr.partitions); err != nil {
		return a, err
	}
	entry, err := chooseGID(p.gids(attr), hostAddresses())
	a.address = Address{entry.gid, attr.lid, uint8(attr.mtu), attr.linkLayer == linkEthernet, attr.flags&portNeedsGRH != 0}
	a.gidIndex = uint8(entry.index)
	return a, err
}

func (p *Port) gids(attr cPortAttr) (table []cGIDEntry) {
	var entry cGIDEntry
	// A route names its GID in one byte.
	for index := range uintptr(min(attr.gids, 256)) {
		if ibvQueryGID.call(addressOf(p.Device.context), uintptr(p.Number), index, uintptr(unsafe.Pointer(&entry)), 0, unsafe.Sizeof(entry)) == nil {
			table = append(table, entry)
		}
	}
	return table
}
