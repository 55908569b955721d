// SPDX-License-Identifier: GPL-2.0

//! [`Position::run_at`] on skbs of each shape that TCP can queue.

use super::runs::Position;
use crate::abstractions::bindings;
use core::slice;
use kernel::page::PAGE_SIZE;
use rdma_support::{
    net::SkBuff,
    prelude::*, //
};

/// The length of an skb's head, those of its fragments, and its `frag_list`.
struct Shape<'a>(usize, &'a [usize], &'a [Shape<'a>]);

const fn linear(len: usize) -> Shape<'static> {
    Shape(len, &[], &[])
}

/// Every fragment is part of a compound page of four pages, and starts this far into it.
const FRAGMENT_OFFSET: usize = PAGE_SIZE - 3;

fn byte_at(offset: usize) -> u8 {
    (offset % 251) as u8
}

fn len_of(skb: &SkBuff) -> u32 {
    skb.size() as u32
}

/// Appends fragments that follow each other in one compound page, apart from `gap` bytes.
fn add_fragments(skb: &SkBuff, lens: &[usize], gap: usize, offset: &mut usize) -> Result {
    let flags = bindings::GFP_KERNEL | bindings::COMPOUND_PAGE;
    // SAFETY: The call only allocates.
    let page = unsafe { kernel::bindings::alloc_pages(flags, 2) };
    (!page.is_null()).then_some(()).ok_or(ENOMEM)?;
    // SAFETY: The four pages are ours, and are not in high memory.
    let bytes =
        unsafe { slice::from_raw_parts_mut(bindings::page_virtual_address(page), 4 * PAGE_SIZE) };
    let mut start = FRAGMENT_OFFSET;
    for &len in lens {
        for byte in &mut bytes[start..start + len] {
            (*byte, *offset) = (byte_at(*offset), *offset + 1);
        }
        // SAFETY: We have a reference to the page.
        unsafe { bindings::frag_page_get(page) };
        // SAFETY: The skb is ours, has room for a fragment, and gets the new reference.
        unsafe { bindings::skb_add_rx_frag(skb.as_raw(), page, start as c_int, len as c_int) };
        start += len + gap;
    }
    // SAFETY: This is the reference from the allocation.
    unsafe { bindings::frag_page_put(page) };
    Ok(())
}

/// Makes an skb whose bytes are those of the pattern from `offset` on.
fn build(
    Shape(head, fragments, list): &Shape<'_>,
    gap: usize,
    offset: &mut usize,
) -> Result<SkBuff> {
    let mut bytes = KVec::from_elem(0, *head, GFP_KERNEL)?;
    for byte in &mut bytes {
        (*byte, *offset) = (byte_at(*offset), *offset + 1);
    }
    let skb = SkBuff::new(&bytes)?;
    add_fragments(&skb, fragments, gap, offset)?;
    let (parent, mut last) = (skb.as_raw(), None);
    for shape in *list {
        let member = build(shape, gap, offset)?;
        let (len, member) = (len_of(&member), member.into_raw());
        // SAFETY: All these skbs are ours alone. The parent takes the member over.
        unsafe {
            match last.replace(member) {
                None => (*bindings::skb_shinfo(parent)).frag_list = member,
                Some(last) => bindings::skb_set_next(last, member),
            }
            (*parent).len += len;
            (*parent).data_len += len;
        }
    }
    Ok(skb)
}

/// Reads from `offset` on, at most `step` bytes of each run. Returns where the right bytes end.
fn read(skb: &SkBuff, mut offset: u32, step: usize) -> u32 {
    let mut position = Position::start_of(skb.as_raw());
    loop {
        // SAFETY: The skb is borrowed, and nobody changes it.
        let run = unsafe { position.run_at(offset) };
        if run.is_empty() {
            return offset;
        }
        // SAFETY: The run is part of the skb.
        for byte in unsafe { &*run }.iter().take(step) {
            if *byte != byte_at(offset as usize) {
                return offset;
            }
            offset += 1;
        }
    }
}

/// Returns whether the shape reads right to its end, from many offsets and in runs of any size.
fn reads_right(shape: &Shape<'_>) -> Result<bool> {
    for gap in [0, 5] {
        let skb = build(shape, gap, &mut 0)?;
        let len = len_of(&skb);
        let mut offsets = (0..=len).step_by(1 + len as usize / 200);
        if !offsets.all(|at| [1, 7, usize::MAX].map(|step| read(&skb, at, step)) == [len; 3]) {
            return Ok(false);
        }
    }
    Ok(true)
}

#[kunit_tests(ferrule_runs)]
mod runs {
    use super::*;

    #[test]
    fn heads_and_fragments() -> Result {
        assert!(reads_right(&linear(40))?);
        assert!(reads_right(&Shape(0, &[9], &[]))?);
        assert!(reads_right(&Shape(5, &[1, 2, 30, 4], &[]))?);
        assert!(reads_right(&Shape(3, &[PAGE_SIZE + 9, 11], &[]))?);
        Ok(())
    }

    #[test]
    fn a_list() -> Result {
        let list = [
            linear(8),
            Shape(0, &[6, 7], &[]),
            linear(0),
            Shape(2, &[3], &[]),
        ];
        assert!(reads_right(&Shape(4, &[5], &list))?);
        assert!(reads_right(&Shape(0, &[], &list))?);
        Ok(())
    }

    #[test]
    fn lists_within_lists() -> Result {
        let leaves = [linear(3), Shape(1, &[2, 4], &[])];
        let inner = [Shape(2, &[], &leaves), linear(5), Shape(0, &[], &leaves)];
        let outer = [Shape(1, &[3], &inner), linear(6), Shape(0, &[], &inner)];
        assert!(reads_right(&Shape(7, &[], &inner))?);
        assert!(reads_right(&Shape(7, &[2], &outer))?);
        assert!(reads_right(&Shape(
            0,
            &[],
            &[Shape(0, &[], &outer), linear(9)]
        ))?);
        Ok(())
    }

    #[test]
    fn reading_stops_at_the_memory_of_a_device() -> Result {
        let skb = build(&Shape(4, &[], &[Shape(3, &[9], &[]), linear(5)]), 0, &mut 0)?;
        // SAFETY: The skb is ours, and so is the first of its list.
        unsafe { bindings::skb_set_unreadable(bindings::skb_frag_list(skb.as_raw())) };
        assert_eq!([0, 7, 10, 16].map(|at| read(&skb, at, 2)), [7, 7, 10, 21]);
        Ok(())
    }

    #[test]
    fn reading_stops_where_a_list_falls_short() -> Result {
        let skb = build(&Shape(4, &[], &[Shape(1, &[], &[linear(2)])]), 0, &mut 0)?;
        // SAFETY: The skb is ours, and only `read` and the drop will look at it.
        unsafe { (*skb.as_raw()).len += 1 };
        // SAFETY: As for the line above.
        unsafe { (*skb.as_raw()).data_len += 1 };
        assert_eq!(read(&skb, 0, usize::MAX), 7);
        Ok(())
    }
}
