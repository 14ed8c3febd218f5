package neighbor

import (
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/mdlayher/ndp"
	"golang.org/x/net/ipv6"
)

type ndpSocket struct {
	conn *ndp.Conn
	mac  net.HardwareAddr
}

func dialNDP(link *net.Interface) (protocol, error) {
	link.MTU = 1500 // sizes the read buffer
	conn, _, err := ndp.Listen(link, ndp.LinkLocal)
	if err != nil {
		return nil, err
	}
	var filter ipv6.ICMPFilter
	filter.SetAll(true)
	filter.Accept(ipv6.ICMPTypeNeighborAdvertisement)
	if err := conn.SetICMPFilter(&filter); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return &ndpSocket{conn: conn, mac: link.HardwareAddr}, nil
}

func (s *ndpSocket) announce(vip netip.Addr) error {
	return s.send(netip.IPv6LinkLocalAllNodes(), &ndp.NeighborAdvertisement{
		Override: true, TargetAddress: vip,
		Options: []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Target, Addr: s.mac}},
	})
}

// ask always uses the solicited-node group, which needs no route to the target.
func (s *ndpSocket) ask(target, _ netip.Addr, _ net.HardwareAddr) error {
	group, err := ndp.SolicitedNodeMulticast(target)
	if err != nil {
		return err
	}
	return s.send(group, &ndp.NeighborSolicitation{
		TargetAddress: target,
		Options:       []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Source, Addr: s.mac}},
	})
}

func (s *ndpSocket) send(to netip.Addr, message ndp.Message) error {
	if err := s.conn.SetWriteDeadline(time.Now().Add(writeTimeout)); err != nil {
		return err
	}
	return s.conn.WriteTo(message, nil, to)
}

func (s *ndpSocket) read() (Claim, error) {
	for {
		message, _, _, err := s.conn.ReadFrom()
		if errors.Is(err, net.ErrClosed) {
			return Claim{}, err
		}
		advert, ok := message.(*ndp.NeighborAdvertisement)
		if !ok {
			continue
		}
		for _, option := range advert.Options {
			if at, ok := option.(*ndp.LinkLayerAddress); ok {
				return Claim{Address: advert.TargetAddress.WithZone(""), MAC: at.Addr, Announced: !advert.Solicited}, nil
			}
		}
	}
}

func (s *ndpSocket) Close() error { return s.conn.Close() }
