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
)

// Device is an open NIC.
type Device struct {
	Name    string
	context *cContext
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
	shun(d.context.commands, d.context.events)
	HideMappings()
	return d, nil
}

// Close follows the closing of all that was made on the device.
func (d *Device) Close() {
	unshun(d.context.commands, d.context.events)
	ibvCloseDevice.destroy(addressOf(d.context))
}
