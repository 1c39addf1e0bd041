//! Lookups, ranges, prefixes and pages.

use std::assert_matches;
use std::ops::{Bound, RangeBounds};

use onceward::testing::Sim;
use onceward::{Cursor, Error, Index, Raw, Result, Table};

use super::*;

#[test]
fn ranges_and_prefixes_match_a_sorted_list() -> Result<()> {
    const BLOBS: Table<[u8], [u8], Raw> = Table::new("blobs");
    const BY_VALUE: Index<[u8], [u8], [u8], Raw> =
        Index::new(BLOBS, "by_value", |_, value| Some(value.to_vec()));
    // Every string of up to two of the bytes that the encoding treats specially.
    let bytes = [0, 1, 0xFF];
    let mut strings = vec![vec![]];
    strings.extend(bytes.iter().flat_map(|&a| [vec![a], vec![a, 0], vec![a, 1], vec![a, 0xFF]]));
    let engine = Sim::new(1).builder(STORE).index(BY_VALUE).open()?;
    let mut rows = Vec::new();
    for (value, key) in
        strings.iter().flat_map(|value| strings[..4].iter().map(move |key| (value, key)))
    {
        rows.push(([&key[..], &[rows.len() as u8]].concat(), value.clone()));
    }
    engine.transact(|tx| rows.iter().try_for_each(|(key, value)| tx.put(BLOBS, key, value)))?;
    rows.sort_by_key(|(key, value)| (value.clone(), key.clone()));

    let view = engine.snapshot()?;
    let select = |filter: &dyn Fn(&Vec<u8>) -> bool| {
        rows.iter().filter(|(_, value)| filter(value)).cloned().collect::<Vec<_>>()
    };
    for prefix in &strings {
        let actual: Vec<_> = view.index_prefix(BY_VALUE, prefix)?.collect::<Result<_>>()?;
        assert_eq!(actual, select(&|value| value.starts_with(prefix)), "{prefix:?}");
    }
    let to_bounds = |string| [Bound::Included(string), Bound::Excluded(string)];
    let bounds: Vec<_> = strings.iter().flat_map(to_bounds).chain([Bound::Unbounded]).collect();
    for range in bounds.iter().flat_map(|&start| bounds.iter().map(move |&end| (start, end))) {
        let mut expected = select(&|value| RangeBounds::<Vec<u8>>::contains(&range, value));
        assert_eq!(view.index_range(BY_VALUE, range)?.collect::<Result<Vec<_>>>()?, expected);
        expected.reverse();
        assert_eq!(view.index_range(BY_VALUE, range)?.rev().collect::<Result<Vec<_>>>()?, expected);
    }
    Ok(())
}

#[test]
fn a_tuple_prefix_matches_complete_members() -> Result<()> {
    let (_sim, engine) = open_indexed(12)?;
    let view = engine.snapshot()?;
    assert_eq!(collect_ids(view.index_prefix(BY_TEAM, "t1")?)?, [4, 10, 1, 7]);
    assert_eq!(collect_ids(view.index_prefix(BY_TEAM, "t")?)?, [0; 0]);
    let key = ("t1".to_owned(), 1);
    assert_eq!(collect_ids(view.index_range(BY_TEAM, &key..=&key)?)?, [1, 7]);
    assert_eq!(collect_ids(view.index_prefix(BY_EMAIL, "1")?)?, [10, 11, 1]);
    assert_eq!(view.get_by(BY_EMAIL, "7@a")?, Some((7, make_user(7))));
    assert_eq!(view.get_by(BY_EMAIL, "7")?, None);
    assert_matches!(view.get_by(BY_TEAM, &key), Err(Error::InvalidOptions(_)));
    Ok(())
}

#[test]
fn pages_cover_a_query_once_in_both_directions() -> Result<()> {
    let (_sim, engine) = open_indexed(36)?;
    let view = engine.snapshot()?;
    let query = || view.index_prefix(BY_TEAM, "t1");
    for (limit, is_reverse) in
        [1, 5, 6, 12, 13, usize::MAX].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let (mut ids, mut cursor, mut page_count) = (Vec::new(), None::<Cursor>, 0);
        while page_count == 0 || cursor.is_some() {
            let page = match is_reverse {
                false => query()?.page(cursor.as_ref(), limit)?,
                true => query()?.page_back(cursor.as_ref(), limit)?,
            };
            ids.extend(page.rows.iter().map(|(id, _)| *id));
            cursor = page.next.map(|cursor| cursor.to_string().parse()).transpose()?;
            page_count += 1;
        }
        if is_reverse {
            ids.reverse();
        }
        assert_eq!((ids, page_count), (collect_ids(query()?)?, 12_usize.div_ceil(limit)));
    }
    assert_matches!(query()?.page(None, 0), Err(Error::InvalidOptions(_)));

    let mut rows = query()?;
    let _consumed = (rows.next(), rows.next_back());
    let remaining = collect_ids(rows.page(None, 99)?.rows.into_iter().map(Ok))?;
    assert_eq!(remaining, collect_ids(query()?)?[1..11]);
    Ok(())
}

#[test]
fn a_cursor_survives_the_removal_of_its_row_and_a_restart() -> Result<()> {
    let (sim, engine) = open_indexed(5)?;
    let cursor = engine.snapshot()?.index_range(BY_EMAIL, ..)?.page(None, 2)?.next;
    engine.transact(|tx| tx.remove(USERS, &1))?;
    drop(engine);
    let engine = make_indexed_builder(&sim).open()?;
    let page = engine.snapshot()?.index_range(BY_EMAIL, ..)?.page(cursor.as_ref(), 1)?;
    assert_eq!(page.rows, [(2, make_user(2))]);
    Ok(())
}

#[test]
fn a_cursor_cannot_leave_its_query_or_its_index() -> Result<()> {
    let (_sim, engine) = open_indexed(12)?;
    let view = engine.snapshot()?;
    let cursor = view.index_prefix(BY_TEAM, "t0")?.page(None, 1)?.next.unwrap();
    let page = view.index_prefix(BY_TEAM, "t2")?.page(Some(&cursor), 99)?;
    assert_eq!(collect_ids(page.rows.into_iter().map(Ok))?, [2, 8, 5, 11]);
    assert_eq!(view.index_prefix(BY_TEAM, "t2")?.page_back(Some(&cursor), 99)?.rows, []);
    assert_matches!(
        view.index_range(BY_EMAIL, ..)?.page(Some(&cursor), 1),
        Err(Error::InvalidCursor(_))
    );

    let text = cursor.to_string();
    assert!(text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)));
    let truncations = (0..text.len()).map(|length| text[..length].to_owned());
    for damaged in truncations.chain([format!("{text}AAAA"), "é".into(), "A".repeat(1 << 20)]) {
        let read_page = |cursor| view.index_range(BY_TEAM, ..)?.page(Some(&cursor), 1);
        assert_matches!(damaged.parse().and_then(read_page), Err(Error::InvalidCursor(_)));
    }
    Ok(())
}

#[test]
fn a_query_conflicts_only_with_changes_to_what_it_has_read() -> Result<()> {
    // Returns how often a transaction runs that reads the first two users of team `t1`, 4 and 10,
    // and an absent email, if `id` is concurrently set to `user`.
    let count_runs = |id: u32, user: User| {
        let (_sim, engine) = open_indexed(12)?;
        let mut run_count = 0;
        engine.transact(|tx| {
            collect_ids(tx.index_prefix(BY_TEAM, "t1")?.take(2))?;
            tx.get_by(BY_EMAIL, "absent")?;
            run_count += 1;
            if run_count == 1 {
                std::thread::scope(|scope| {
                    scope.spawn(|| engine.transact(|tx| tx.put(USERS, &id, &user))).join().unwrap()
                })?;
            }
            tx.put(USERS, &99, &make_user(99))
        })?;
        Ok::<_, Error>(run_count)
    };
    let in_team = |level| User { email: None, team: "t1".into(), level };
    assert_eq!(count_runs(5, in_team(0))?, 2, "a row enters the range");
    assert_eq!(count_runs(4, in_team(9))?, 2, "a row leaves the range");
    assert_eq!(count_runs(4, in_team(0))?, 2, "a row changes, but not its index key");
    assert_eq!(count_runs(5, User { email: Some("absent".into()), ..make_user(5) })?, 2);
    assert_eq!(count_runs(5, in_team(1))?, 1, "a row enters the unread part of the range");
    Ok(())
}
