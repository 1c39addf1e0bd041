//! The stored bytes of a subscription, and of the record of a delivery to one.

use super::Subscription;
use super::subscriptions::{list_subscriptions, subscribe};
use crate::golden_tests::{Rows, assert_rows, bytes, id, with_rows};
use crate::inbox::dedup::record_delivery;
use crate::keyspaces::SUBSCRIPTIONS;

#[test]
fn a_subscription_alone_and_in_a_group() {
    const STORED: Rows<'_> = &[("0c 04 'news' 'alone'", ""), ("0c 04 'news' 'member'", "'group'")];
    let members = [("alone", None), ("member", Some("group"))];
    with_rows(&[], |txn| {
        for (subscriber, group) in members {
            subscribe(&mut txn.store, "news", subscriber, group).unwrap();
        }
        assert_rows(&txn.store, &[SUBSCRIPTIONS], STORED);
    });
    with_rows(STORED, |txn| {
        let expected = members.map(|(subscriber, group)| Subscription {
            topic: "news".into(),
            subscriber: subscriber.into(),
            group: group.map(Into::into),
        });
        assert_eq!(list_subscriptions(&txn.store, None).unwrap(), expected);
    });
}

#[test]
fn the_record_of_a_delivery() {
    const KEY: &str = "00 00 'm'";
    with_rows(&[], |txn| {
        assert!(record_delivery(txn, &id("m")).unwrap());
        assert_eq!(txn.store.get(&bytes(KEY)).unwrap(), Some(bytes("T9")));
    });
    with_rows(&[(KEY, "T9")], |txn| assert!(!record_delivery(txn, &id("m")).unwrap()));
}
