//! What a register or a stack slot holds, as a sum of unknowns.

/// An unknown. Addresses are cut to 32 bits, which no code model exceeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Node {
    /// The stack pointer at the function's entry.
    Stack,
    /// The thread pointer.
    Thread,
    /// The address that the field or word at this place names.
    Taken(u32),
    /// A field's value, which names a variable if it is ever added to the thread pointer.
    Offset(u32),
    /// A function's entry, and the argument's number.
    Argument(u32, u8),
    /// Where paths meet: the block, and the register's number or the slot's offset.
    Joined(u32, i32),
    /// The result of this instruction or call.
    Made(u32),
    /// A result that is no pointer.
    Number(u32),
    /// Whatever is stored in the variable at this address.
    Cell(u32),
    ThreadCell(u32),
    /// Whatever is stored at this offset in any object.
    Field(i32),
}

const UNUSED: (Node, i32) = (Node::Stack, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    /// With their factors. The unused come last, so that equal sums compare equal.
    terms: [(Node, i32); 3],
    pub offset: i64,
}

impl Value {
    pub const fn constant(offset: i64) -> Self {
        Self {
            terms: [UNUSED; 3],
            offset,
        }
    }

    pub fn of(node: Node) -> Self {
        Self {
            terms: [(node, 1), UNUSED, UNUSED],
            offset: 0,
        }
    }

    pub fn terms(&self) -> impl Iterator<Item = (Node, i32)> + use<> {
        self.terms.into_iter().take_while(|term| term.1 != 0)
    }

    /// The terms that may be the pointer, if the sum is one.
    pub fn bases(&self) -> impl Iterator<Item = Node> + use<> {
        self.terms().filter(|term| term.1 == 1).map(|term| term.0)
    }

    pub fn has(&self, node: Node) -> bool {
        self.bases().any(|base| base == node)
    }

    /// Whether something that may be a pointer is subtracted.
    pub fn is_difference(&self) -> bool {
        (self.terms()).any(|(node, factor)| factor == -1 && !matches!(node, Node::Number(_)))
    }

    pub fn as_constant(&self) -> Option<i64> {
        (self.terms[0].1 == 0).then_some(self.offset)
    }

    /// The node, if only a constant is added to it.
    pub fn as_node(&self) -> Option<Node> {
        (self.terms[0].1 == 1 && self.terms[1].1 == 0).then_some(self.terms[0].0)
    }

    pub fn as_slot(&self) -> Option<i32> {
        self.as_node().filter(|&node| node == Node::Stack)?;
        self.offset.try_into().ok()
    }

    pub fn moved(mut self, distance: i64) -> Self {
        self.offset = self.offset.wrapping_add(distance);
        self
    }

    pub fn without(mut self, node: Node) -> Self {
        if let Some(index) = self.terms().position(|term| term.0 == node) {
            self.terms[index] = UNUSED;
            self.terms[index..].rotate_left(1);
        }
        self
    }

    /// `self + factor * other`, unless that has too many terms.
    pub fn plus(mut self, other: Self, factor: i64) -> Option<Self> {
        for (node, own) in other.terms() {
            let earlier = self.terms().find(|term| term.0 == node).map_or(0, |t| t.1);
            let sum = i32::try_from(i64::from(own).checked_mul(factor)?).ok()?;
            let sum = sum.checked_add(earlier)?;
            self = self.without(node);
            if sum != 0 {
                *self.terms.iter_mut().find(|term| term.1 == 0)? = (node, sum);
                self.terms.sort_by_key(|term| (term.1 == 0, term.0));
            }
        }
        Some(self.moved(other.offset.wrapping_mul(factor)))
    }
}
