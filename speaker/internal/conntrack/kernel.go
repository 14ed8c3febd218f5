// Package conntrack finds and removes the tracked connections of load balancers.
package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/keeplb/keeplb/internal/record"
)

// Flow is a tracked connection.
type Flow struct {
	// ID tells a flow from a later one with the same addresses and ports.
	ID       uint32
	Protocol record.Protocol // empty for any other
	Client   netip.Addr
	// Listener is the address that the client called, and Member is what that became.
	Listener, Member netip.AddrPort
	Mark             uint32
	// Answered is set once a packet has come back.
	Answered bool
	// Open is set for a TCP connection that has been answered, and that is not fully closed.
	Open bool
}

// Sweep shows visit each flow, and deletes those for which it returns true. It streams, since a
// busy node's table would not fit the speaker's memory.
func Sweep(visit func(Flow) (remove bool)) (removed int, err error) {
	return sweep(newRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC), visit)
}

const (
	statusMask = 26     // CTA_STATUS_MASK
	seenReply  = 1 << 1 // IPS_SEEN_REPLY
)

// SweepUnanswered is Sweep for the flows that have had no reply. It costs far less, except on an
// old kernel, which ignores the filter.
func SweepUnanswered(visit func(Flow) (remove bool)) (removed int, err error) {
	list := newRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC)
	list.AddData(nl.NewRtAttr(nl.CTA_STATUS, nl.BEUint32Attr(0)))
	list.AddData(nl.NewRtAttr(statusMask, nl.BEUint32Attr(seenReply)))
	return sweep(list, func(flow Flow) bool { return !flow.Answered && visit(flow) })
}

func sweep(list *nl.NetlinkRequest, visit func(Flow) (remove bool)) (removed int, err error) {
	var doomed [][]byte
	err = list.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		if len(message) > nl.SizeofNfgenmsg && visit(parseFlow(message[nl.SizeofNfgenmsg:])) {
			doomed = append(doomed, append([]byte(nil), message...))
		}
		return true
	})
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
		return 0, fmt.Errorf("listing connections: %w", err)
	}
	for _, message := range doomed {
		request := newRequest(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, message[0])
		request.AddRawData(message[nl.SizeofNfgenmsg:])
		if _, err := request.Execute(unix.NETLINK_NETFILTER, 0); err != nil && !errors.Is(err, unix.ENOENT) {
			return removed, fmt.Errorf("deleting a connection: %w", err)
		}
		removed++
	}
	return removed, nil
}

func newRequest(operation, flags int, family uint8) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|operation, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	return request
}

// attribute returns the value at a path of nested netlink attributes, or nil.
func attribute(data []byte, path ...uint16) []byte {
	for len(data) >= unix.SizeofNlAttr {
		length, kind := int(binary.NativeEndian.Uint16(data)), binary.NativeEndian.Uint16(data[2:])&nl.NLA_TYPE_MASK
		switch {
		case length < unix.SizeofNlAttr || length > len(data):
			return nil
		case kind == path[0] && len(path) == 1:
			return data[unix.SizeofNlAttr:length]
		case kind == path[0]:
			return attribute(data[unix.SizeofNlAttr:length], path[1:]...)
		}
		data = data[min(len(data), (length+3)&^3):]
	}
	return nil
}

// The TCP states in which data may still flow.
const tcpSynReceived, tcpCloseWait = 2, 5

func parseFlow(data []byte) Flow {
	original, reply := attribute(data, nl.CTA_TUPLE_ORIG), attribute(data, nl.CTA_TUPLE_REPLY)
	flow := Flow{
		Client:   end(original, nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT).Addr(),
		Listener: end(original, nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT),
		Member:   end(reply, nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT),
	}
	if number := attribute(original, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM); len(number) == 1 && number[0] == unix.IPPROTO_TCP {
		flow.Protocol = record.TCP
	} else if len(number) == 1 && number[0] == unix.IPPROTO_UDP {
		flow.Protocol = record.UDP
	}
	flow.ID, flow.Mark = word(data, nl.CTA_ID), word(data, nl.CTA_MARK)
	flow.Answered = word(data, nl.CTA_STATUS)&seenReply != 0
	state := attribute(data, nl.CTA_PROTOINFO, nl.CTA_PROTOINFO_TCP, nl.CTA_PROTOINFO_TCP_STATE)
	flow.Open = len(state) == 1 && state[0] >= tcpSynReceived && state[0] <= tcpCloseWait
	return flow
}

// word returns a 32-bit attribute, or 0.
func word(data []byte, kind uint16) uint32 {
	if value := attribute(data, kind); len(value) == 4 {
		return binary.BigEndian.Uint32(value)
	}
	return 0
}

func end(tuple []byte, ipv4, ipv6, port uint16) netip.AddrPort {
	addr, ok := netip.AddrFromSlice(attribute(tuple, nl.CTA_TUPLE_IP, ipv4))
	if !ok {
		addr, _ = netip.AddrFromSlice(attribute(tuple, nl.CTA_TUPLE_IP, ipv6))
	}
	if number := attribute(tuple, nl.CTA_TUPLE_PROTO, port); len(number) == 2 {
		return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(number))
	}
	return netip.AddrPortFrom(addr, 0)
}
