package neighbor

import (
	"errors"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/mdlayher/arp"
)

var (
	broadcastMAC = net.HardwareAddr{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	unknownMAC   = make(net.HardwareAddr, 6)
)

type arpSocket struct {
	client *arp.Client
	mac    net.HardwareAddr
	closed atomic.Bool
}

func dialARP(link *net.Interface) (protocol, error) {
	client, err := arp.Dial(link)
	if err != nil {
		return nil, err
	}
	return &arpSocket{client: client, mac: link.HardwareAddr}, nil
}

// announce sends both forms of gratuitous ARP, as routers differ in which one they believe.
func (s *arpSocket) announce(vip netip.Addr) error {
	return errors.Join(
		s.send(arp.OperationRequest, vip, vip, unknownMAC, broadcastMAC),
		s.send(arp.OperationReply, vip, vip, s.mac, broadcastMAC))
}

func (s *arpSocket) ask(target, from netip.Addr, mac net.HardwareAddr) error {
	if mac == nil {
		mac = broadcastMAC
	}
	return s.send(arp.OperationRequest, from, target, unknownMAC, mac)
}

func (s *arpSocket) send(operation arp.Operation, from, target netip.Addr, targetMAC, to net.HardwareAddr) error {
	packet, err := arp.NewPacket(operation, s.mac, from, targetMAC, target)
	if err != nil {
		return err
	}
	if err := s.client.SetWriteDeadline(time.Now().Add(writeTimeout)); err != nil {
		return err
	}
	return s.client.WriteTo(packet, to)
}

func (s *arpSocket) read() (Claim, error) {
	for !s.closed.Load() {
		// A malformed packet is an error, and so is a link that goes down; the socket survives both.
		packet, _, err := s.client.Read()
		if err == nil && packet.SenderIP.Is4() && !packet.SenderIP.IsUnspecified() {
			return Claim{Address: packet.SenderIP, MAC: packet.SenderHardwareAddr, Announced: packet.SenderIP == packet.TargetIP}, nil
		}
	}
	return Claim{}, net.ErrClosed
}

func (s *arpSocket) Close() error {
	s.closed.Store(true)
	return s.client.Close()
}
