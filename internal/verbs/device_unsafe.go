package verbs

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

var (
	ibvGetDeviceList  = declare("ibv_get_device_list")
	ibvFreeDeviceList = declare("ibv_free_device_list")
	ibvGetDeviceName  = declare("ibv_get_device_name")
	ibvOpenDevice     = declare("ibv_open_device")
	ibvCloseDevice    = declare("ibv_close_device")
	ibvQueryDevice    = declare("ibv_query_device")
	ibvQueryPort      = declare("ibv_query_port")
	ibvQueryGID       = declare("_ibv_query_gid_ex")
)

// Device is an open NIC.
type Device struct {
	Name    string
	context *cContext
}

// Port is a port of a device, as it was when it was listed.
type Port struct {
	Device *Device
	Number uint8
	// Unusable is nil, or says why the port can carry nothing.
	Unusable error
	// MessageBytes bounds one request.
	MessageBytes int
	Address      Address
	GIDIndex     uint8
}

// Address is how a port is reached.
type Address struct {
	GID [16]byte
	LID uint16
	// MTU is from 1 (256 bytes) to 5 (4096).
	MTU uint8
	// Ethernet means RoCE, and not InfiniBand.
	Ethernet bool
}

// DeviceNames lists at least one device, or says why there is none.
func DeviceNames() (names []string, err error) {
	err = eachDevice(func(name string, _ uintptr) { names = append(names, name) })
	return names, err
}

func eachDevice(visit func(name string, device uintptr)) error {
	if err := loadLibrary(); err != nil {
		return fmt.Errorf("%w: %w", ErrNoDevice, err)
	}
	var count int32
	list, err := create[uintptr](ibvGetDeviceList, uintptr(unsafe.Pointer(&count)))
	if errors.Is(err, unix.ENOSYS) {
		return fmt.Errorf("%w: the kernel has not loaded ib_uverbs", ErrNoDevice)
	} else if err != nil {
		return fmt.Errorf("%w: %w", ErrNoDevice, err)
	}
	defer func() { _ = ibvFreeDeviceList.call(addressOf(list)) }()
	if count == 0 {
		return fmt.Errorf("%w: libibverbs finds none", ErrNoDevice)
	}
	for _, device := range unsafe.Slice(list, count) {
		name, _ := create[byte](ibvGetDeviceName, device)
		visit(unix.BytePtrToString(name), device)
	}
	return nil
}

// Open opens the device of that name.
func Open(name string) (*Device, error) {
	d, failure := &Device{Name: name}, errors.New("no such device")
	err := eachDevice(func(listed string, device uintptr) {
		if listed == name {
			d.context, failure = create[cContext](ibvOpenDevice, device)
		}
	})
	if err != nil {
		return nil, err
	} else if failure != nil {
		return nil, fmt.Errorf("%s: %w", name, failure)
	}
	return d, nil
}

// Close follows the closing of all that was made on the device.
func (d *Device) Close() { _ = ibvCloseDevice.call(addressOf(d.context)) }

// Ports lists the device's ports, and chooses a GID for each.
func (d *Device) Ports() ([]*Port, error) {
	var attr cDeviceAttr
	if err := ibvQueryDevice.call(addressOf(d.context), uintptr(unsafe.Pointer(&attr))); err != nil {
		return nil, fmt.Errorf("%s: %w", d.Name, err)
	}
	ports := make([]*Port, attr.ports)
	for i := range ports {
		ports[i] = &Port{Device: d, Number: uint8(i + 1)}
		if err := ports[i].query(); err != nil {
			ports[i].Unusable = fmt.Errorf("%v: %w", ports[i], err)
		}
	}
	return ports, nil
}

func (p *Port) String() string { return fmt.Sprintf("%s:%d", p.Device.Name, p.Number) }

func (p *Port) query() error {
	context := addressOf(p.Device.context)
	var attr cPortAttr
	if err := ibvQueryPort.call(context, uintptr(p.Number), uintptr(unsafe.Pointer(&attr))); err != nil {
		return err
	}
	if attr.state != portActive {
		return errors.New("the port is not active")
	}
	var table []cGIDEntry
	// A route names its GID in one byte.
	for index := range uintptr(min(attr.gids, 256)) {
		var entry cGIDEntry
		if ibvQueryGID.call(context, uintptr(p.Number), index, uintptr(unsafe.Pointer(&entry)), 0, unsafe.Sizeof(entry)) == nil {
			table = append(table, entry)
		}
	}
	entry, err := chooseGID(table, hostAddresses())
	p.MessageBytes, p.GIDIndex = int(attr.messageBytes), uint8(entry.index)
	p.Address = Address{entry.gid, attr.lid, uint8(attr.mtu), attr.linkLayer == linkEthernet}
	return err
}
