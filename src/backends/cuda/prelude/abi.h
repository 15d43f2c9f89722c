// What generated code and the host know of each other.

namespace abi {

using i64 = long long;

/// Of a block whose tiles have no small bounds.
constexpr int kThreads = 256;

/// The one parameter of a stage is an array of words, within the 4 KiB that every driver allows.
/// Further words, and the tensors of lists, lie in a table at the start of the workspace.
constexpr int kMostWords = 496;
enum Word { kWorkspace, kMailbox, kSender, kSecondRun, kFirstFreeWord };

/// A ring of messages from one device to the host. A message is its length in words, the sender
/// and the site, and then the values. Those of a Check are its operands after the condition. Those
/// of a Print are, for each operand, its extents and then its elements. Floats travel as doubles.
///
/// The device writes the length last. The host takes the message at `consumed` once its length is
/// not zero, sets its words to zero, and then advances `consumed`.
template <int kWords>
struct Ring {
  static constexpr int kHeader = 3;
  static constexpr int kCapacity = kWords;

  alignas(128) i64 reserved;  ///< Only the device writes this.
  alignas(128) i64 consumed;  ///< Only the host writes this.
  alignas(128) i64 lost;      ///< Set when a message did not fit.
  i64 words[kWords];
};

/// Zeroed host memory that is mapped into one device, so that reading it needs no synchronisation.
struct Mailbox {
  Ring<1024> faults;  ///< It takes a message only when it is empty, and loses the others silently.
  Ring<1 << 17> prints;
  alignas(128) unsigned lock;  ///< For `device::exclusively`. The host leaves it alone.
};

}  // namespace abi
