SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA surefoot;
CREATE FUNCTION surefoot.claim_new_key(lock_id bigint, idle_limit text, a_tenant text, a_principal text, a_use_case text, a_key bytea) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    idle_limit := set_config('idle_in_transaction_session_timeout', idle_limit, true);
    IF NOT pg_try_advisory_xact_lock(lock_id) THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM surefoot.idempotency_keys
        WHERE tenant = a_tenant AND principal = a_principal
            AND use_case = a_use_case AND key_digest = a_key
    );
END
$$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.notes (
    id integer NOT NULL,
    title character varying NOT NULL
);
CREATE SEQUENCE public.notes_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.notes_id_seq OWNED BY public.notes.id;
CREATE UNLOGGED TABLE surefoot.counters (
    name text NOT NULL COLLATE pg_catalog."C",
    hits bigint NOT NULL,
    expires_at bigint NOT NULL
)
WITH (fillfactor='70');
CREATE TABLE surefoot.heartbeats (
    owner text NOT NULL,
    alive_until bigint NOT NULL
);
CREATE TABLE surefoot.idempotency_keys (
    tenant text NOT NULL COLLATE pg_catalog."C",
    principal text NOT NULL COLLATE pg_catalog."C",
    use_case text NOT NULL COLLATE pg_catalog."C",
    key_digest bytea NOT NULL,
    request_hash bytea NOT NULL,
    state text NOT NULL,
    owner text,
    lease_until bigint,
    status integer,
    response bytea,
    response_object text,
    created_at bigint NOT NULL,
    expires_at bigint NOT NULL
);
ALTER TABLE ONLY surefoot.idempotency_keys ALTER COLUMN response SET STORAGE EXTERNAL;
CREATE TABLE surefoot.operation_parts (
    operation text NOT NULL,
    number bigint NOT NULL,
    content bytea NOT NULL
);
ALTER TABLE ONLY surefoot.operation_parts ALTER COLUMN content SET STORAGE EXTERNAL;
CREATE TABLE surefoot.operation_signals (
    operation text NOT NULL,
    cancel bigint DEFAULT 0 NOT NULL,
    done bigint,
    total bigint,
    expires_at bigint NOT NULL
);
CREATE TABLE surefoot.operations (
    id text NOT NULL,
    name text NOT NULL,
    tenant text NOT NULL,
    principal text NOT NULL,
    status text NOT NULL,
    input bytea,
    items bigint,
    outcome bytea,
    attempts bigint DEFAULT 0 NOT NULL,
    worker text,
    lease_until bigint,
    due_at bigint,
    created_at bigint NOT NULL,
    expires_at bigint
);
CREATE TABLE surefoot.secret (
    id integer NOT NULL,
    root bytea NOT NULL,
    sealed boolean NOT NULL,
    CONSTRAINT secret_id_check CHECK ((id = 1))
);
CREATE TABLE surefoot.version (
    number integer NOT NULL
);
ALTER TABLE ONLY public.notes ALTER COLUMN id SET DEFAULT nextval('public.notes_id_seq'::regclass);
INSERT INTO public.notes VALUES (1, 'crème');
INSERT INTO public.notes VALUES (2, 'b');
INSERT INTO public.notes VALUES (3, 'c');
INSERT INTO public.notes VALUES (4, 'd');
INSERT INTO public.notes VALUES (5, 'e');
INSERT INTO public.notes VALUES (6, 'f');
INSERT INTO public.notes VALUES (7, 'g');
INSERT INTO public.notes VALUES (8, 'h');
INSERT INTO surefoot.counters VALUES ('{80007b62f003ec0bd84724b07269129f}::60:29980679', 0, 1798840896416);
INSERT INTO surefoot.counters VALUES ('{140a0a0327fece5e88f986fb25e0417e}::60:29980679', 0, 1798840896443);
INSERT INTO surefoot.counters VALUES ('{cce721d3457927c4c28ea947a3649dee}::60:29980679', 0, 1798840896457);
INSERT INTO surefoot.counters VALUES ('{958d79d3869006f46d54d7a923c350a1}::60:29980679', 0, 1798840896467);
INSERT INTO surefoot.counters VALUES ('{71adc3f04c2b7c4c63167ebc75e0402e}::60:29980679', 0, 1798840896473);
INSERT INTO surefoot.counters VALUES ('{45b0dc9c52e7f13ef461ab2638c806b4}::60:29980679', 0, 1798840896486);
INSERT INTO surefoot.counters VALUES ('{e417787fc0293cea17d45a221d14ee53}::60:29980679', 0, 1798840896479);
INSERT INTO surefoot.counters VALUES ('{4ec8019dc816d8a9201f4453a89b4a69}::60:29980679', 0, 1798840896770);
INSERT INTO surefoot.counters VALUES ('{0d694f9febc14ca248c2c62d27e95325}::60:29980679', 0, 1798840896493);
INSERT INTO surefoot.counters VALUES ('{d6f281994e831ac9e8fdc0150c75aa82}::60:29980679', 0, 1798840896692);
INSERT INTO surefoot.counters VALUES ('{eb3efa108fd5d85783c0e3daaa1af66f:5be67c7323f27b092dc3b820e37422e8}::60:29980679', 35, 1798840896418);
INSERT INTO surefoot.idempotency_keys VALUES ('eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'POST /v1/notes', '\xa789b78a309ba9715d61afbf070b23d97c4b8f8d8a1642258a89f2711953b9ea', '\x4d1846dcfc2857649b7ceca9d5f25d02b6337008cb97a09c7b0dbd5b5d2992d0', 'done', NULL, NULL, 201, '\x09c231c475a5413958fcaa4032a220295928de6570019116176c40a5cfca8ed9fc43246500695b11b391ad1d58654721632fc9090d3b6370c74041dc2beb83de1cbb05912640e9d2a103fcf0dd573de42592b31fc39630ada13a0e707a02fff4f6e6b67048a1adcab19170d757f2f38fefd04efd113567f00f993bec31c7c1ee8f02635d72b9df9d03267372986c38e301e503fcf9fd0c12eb35323d603390440689ec4aa7b6c4c7879686b28923670bf1c37500fd534bd407c2c32134e906c9464586ea1cbd34db289481743db2ad8e010d499c11795db61cd028f548c82a', NULL, 1798840775426, 1798927175426);
INSERT INTO surefoot.idempotency_keys VALUES ('eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'POST /v1/notes', '\xe2658446cd318115df243bb80a6a072e761d7a478552292bd384bb7a9b8eb0b4', '\x3fd1cfe079bbb250672960c774b8df5f702bd9bde70ee7aca58976d775ed9420', 'done', NULL, NULL, 201, '\xb836d475e2067ee137bb9a68d8bb3998a972106470144279ee508984eed8d8146c5d126f2f6748652010e3c044b675d5f556a613093e1183d3235a8b02001fb94a3cc3601a14b74d082b124d211101dfa9d2f427a87343fb2c6bc5dc552569566e8918e82168e14a2381502e207a87af394fdf855e149ccf8d27a978eb81a8c1edaadaa67cb7fe903329998c8d73037833d15fed69155decdae5a1389dcb1ffedb3cf5ff4969448f943b49ded9ccd7c19af539e5d6a7e254a48b0552a298b785060abc03078f0f63e95913f7e394582ac479e48b173f56c28504924ee6', NULL, 1798840775433, 1798927175433);
INSERT INTO surefoot.idempotency_keys VALUES ('eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'POST /v1/notes', '\x0e10cd78f139e533e44c9afc8950ad7bc4292b07e8c95d5c342a7ea256f3e47f', '\x80322bb86d3fe59e269fda680e4b339dac8d5841b782de3194fe416d0f88c552', 'done', NULL, NULL, 201, NULL, 'surefoot-responses/499703/21f2f3e1b6fb3228c7bc8d91700ba298', 1798840775440, 1798927175440);
INSERT INTO surefoot.idempotency_keys VALUES ('eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'POST /v1/forms', '\x8ffd33694a0d099f395b877bfb967eef8407a453bc8e3ce7b02de323b943fa74', '\xfa0d0d82329934604bca1a8a4381ebbb29649982d1485ff806e661b37b764c88', 'done', NULL, NULL, 201, '\x3c754e892efa5b1c0b211e1580b79aaebe00fb99eaf21f8a2f206f5f23dc7e095bc57f724f6faab968cdd51a1a3bc935a5128799504becd73907f83bf590d5b8d74500e918e4a7f6dc8c691fae78044c4ff65fc4f53cbb737dc2a4d27a5f983d2fe971fdab4765e133f03c898c963a3813c7c40b6241b46c427c98bf379a822afff6b1606c3dc5dadfa25dd73c7c75f5d4514e2c1a80b095b52570514a532573fcad580f04dede9905ae5c0bb2f08acd404da6b02e98e88071a5d1', NULL, 1798840775448, 1798927175448);
INSERT INTO surefoot.idempotency_keys VALUES ('eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'POST /v1/forms', '\x56b006fe275054b7ace1546e32f8cf3361179b94d8956b478bac7b487a1bd52a', '\x153e35c41ef754bcc6ab6e2f9c74245d7dfff6ddcd73e5b096a11f6d07527ecf', 'done', NULL, NULL, 201, '\xcc554a535bcc618671ed76b3e58d7b41cae0e5336d49fffb8dea021517cd948244aa4420f01bef56faa863ce146e9ec81d7273ab7737c513c2b658650c548295a6d34cf1cab0dfc3733bd587d873339e309548e13c0dc4443ee530355a84e9e7765d64cb2289d9ba759ef267b3888d2e629a5c5932f988a4baa6c9351e6f8d3350399f30d2cff74d2d47fdbb306e6d35bba127aed2b22dcac7ac8b5d1f7d3edaee9838cd5285ee8a93856466ee253a9720ef5764f17c6ddf4f1321', NULL, 1798840775454, 1798927175454);
INSERT INTO surefoot.idempotency_keys VALUES ('eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'POST /v1/regrets', '\x2562e2dff10aba925c2bf4dea724a072976b87d7c54ae7de17d627007051b882', '\xb82c267f2451df7f12c891a65823becfb7e17b2fc650084900ba870842deb576', 'done', NULL, NULL, 409, '\x21780a66be5ad161f64c9bca9f6da6d85ffe24761b221b667fa2f7b4967ff8f6bb3b794300a92c17a00093b64220ddf750522d6a9a0df7a8e188cc4e3c26217683ac3064b3d61bb0bb899f829576ccb60fe1ff75997309219be6ed5b5dddac4697d73de7b44544b9e413fb6dcbe571b6b945bbe05cb3dc37e394ec9f80c1c042c3f85dd2c7852f34c411522a9a5fdb63343cf5822dab72b379cb05ac4fc23552e29d5df7dd5fa3cb8144dd1229253cad83e53bf134439856fdafa49e123a', NULL, 1798840775462, 1798927175462);
INSERT INTO surefoot.idempotency_keys VALUES ('eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'POST /v1/mails', '\x30014388d5604f518b7caa3002cec6942b99726511cc39e534ccb5268fd47789', '\x63fd8dafe5ecc7eef12ad359cd9444d073bd794c40128c3b1ce8430284b6996d', 'unknown', '7e789abe528a34c00e085e61e4236ad1', 1798840805469, NULL, NULL, NULL, 1798840775469, 1798927175469);
INSERT INTO surefoot.idempotency_keys VALUES ('eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'POST /v1/copies', '\x305e58c46dc1f74b71ccf16f5471bbdb774936baf893aaf24e6d24740e53df9b', '\x66dde84e556e14083e6ca3258d3ca807b78811ddac600c681e336ba2c0a2e813', 'done', NULL, NULL, 202, '\xd2eb3f95f4531fbcec1451f248ea14703c259077896324949e9ee2108d4e31af5734e6518caa1a73ce6e6f0f1df278cc65540707cb4e9065533dcaedb76e48839f105fa5a9189ed3afc9279bd91fbfe8dfefd48e27bc5b349c634ce592836fffff37f779519cce17405dcdc612d21407d4a3f5c1b84277d2cefec12eafc2852f4fb9caaa383fa56aa1b4bf046bf512065eb64c392cf49d34e4d089c465cfcfa9dbbecc337990c86fc244c16d7584742b1fe8cf13cef3b5fdb29d8a103143ea7a1aa66ea6e47235473b26ab2cebe60b64f2767854833819dd346d00cc245aa467aa8b64b75ad2b22c6e4bee287d5b03ea5a8a72d3f568b57d0d48b192d4f5249d14084891ad4683b2e808f3da5c04d208155ff877df24633b705c9e314a43abca747d926c8b689733d1bae52ec6386a678be90677dd810707fe718022fabe0a8228fc96', NULL, 1798840775484, 1798927175484);
INSERT INTO surefoot.idempotency_keys VALUES ('eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'POST /v1/imports', '\x5a76a1880b1ff8f38831613cafaa82fe7bb6ff7b01d9ee07e3f7b47f8b35678e', '\x843c355cc3c89c13bf6e1e47d635c1fe44c0e108cbcf4e4905643f7179ae0e9a', 'done', NULL, NULL, 202, '\x1eab143bdea4e0a8531abf4c0b0b34c726bd35f8a0fa50c7e9de0f6d55da0da82b501f264311065959a64028033e0992b4f8f5069813d9a99adc3e60cbddffbdbdbae91d7d61647d31c3289a26a66f20515f49564a387855e155eae37a8ce9ac93d96d101fe3164264201d96e0fcc133eaef9a8667741c8cc779d005c81a2d099a621a2ebcdf38e4a629eb8264d56a8082b0096932cbb43cc5a3c53155ae00cd3c0653673031a784454564b8f364fe3379ac47e9aaf04423a93b82ab7e6f312384d0bc27ca9387a73022ef526e0011b8bd67c1d1222c1c277b49c5466ca3705ab2726bd4fce550dd831a7ef0767e70d672ee3fd354d5a74111e488460c357bde369801208b7e4a706185dd37200f0b21bd9d9ec9278bc2a4118cbd0ba99d1d44508f5d717d677128e5265cca95289c9cc4d1be3a9fe8dba4334aef682dfc842467a4c3', NULL, 1798840775490, 1798927175490);
INSERT INTO surefoot.idempotency_keys VALUES ('eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'POST /v1/copies', '\xbd208b8508f70b7eb1bbf1ca2f315848d9eed41774e9a6f50adf43c5065a5dbd', '\x0d8c2ad95ed76192b95616a152ec69c8a7be2b09cee8c3830d1ea1cd2f902f9d', 'done', NULL, NULL, 202, '\xd82c3c6eace35b830274bf3076de686fe1fc1fbe401dd370e46d38dfc469daec87a0225ad3e9fe2a5512bad1b5cf3e0be21dafb7714eb689af6e85cb5736119e9bfe20534e6807cab13dedcf181bcd48fdf9b76043c83feb490395f2ed0829d877e09e17b532dd74d5b60b9773c7efdc3814964fc6bffa7c81660ca30585ddc2010db8bbd498db6d2d9fe7b047c77602c22ec5854b15f55441becf362f6650b23afe59ccd3ca405094b6cc4da22ad5da4d1151ee27ae3a2f661592c215c9a0d89e0bafa7db8c2ed78c609f56ce312b4344b5a3d524e383be2c6019deef95a59c27360c92910b5fd4bbf4b2e8f4025d7575eeabbdd039fa74db089f0bb9992d437615a0a4bb2ec980d1620962cfb410c359f85299388c1534db0c02c05f1321f7813fd2fa8901df4d0f39d039f15e64177f4fc90cd997d014ae76cb742f2f9fa2c9c1b0', NULL, 1798840775689, 1798927175689);
INSERT INTO surefoot.operation_parts VALUES ('01MB9M7WSSK2SYWFGWYGMFN2YP', 0, '\x87a9ab9e173c7dd2c048b6173929ebe231a8ee28c4efbc38b7943f58db1d34fbd67820c2ac');
INSERT INTO surefoot.operation_parts VALUES ('01MB9M7WT1JS2NDM63BG3ZER2P', 0, '\xfed9445ad4e0f60e554f5f8931b8e5db8425877582f6cefcb4749f6fc340ac45cb47769344b3688f646ab26786d8362997dd4413359a7aa4c1ee14df296bc6d53745486cf369ea5c9b8b0e3fe9e8a25828e4');
INSERT INTO surefoot.operation_parts VALUES ('01MB9M7WT1JS2NDM63BG3ZER2P', 1, '\x4cb4382283f0dc78366d4a3eda73d1a62fc245b4c4c4a49b046cdc22dc4a01e801fdb1edbe5fdd7b056b985baa111444c4311147f84bd4a00a16c8106d3563b9da90705d1586f6f83abfaa85e441b66356fb3e77cb4dd6f45a7f5bc9e5a49c97cc7a65a2b4a7e402446888d3353301ff802229bc89c0e121e47f4746844a4dd3cf5f3363c87a087a96a34db45b213dacf1449ba38b84720fd134d9d3ff07f321c22399ba20b6ad5f7dace720eee4b6e4');
INSERT INTO surefoot.operations VALUES ('01MB9M7WSSK2SYWFGWYGMFN2YP', 'notes.copy', 'eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'SUCCEEDED', NULL, NULL, '\x16376e90f1a0386db19bcdb1c476a218fc05125e045b6421542592b8a421252f30b7fdd4c9a178493e8350835744834ecf57cf885df1a2bf7f8f9f3b05f6d5c77d0ef764ac07bc9c11edc80314db131b8e4f4fb62d926948f07997bdef35052b16321be307efd03f3f7d9adf88825b154b83b49d7903c18d71df9ec4e0da4770d65084ddf8b33e8ec4236c13f80b9883f7a903969b7b2e924c571ec7723273d7f1a82147134bda2685580181b6112d410e8b0ba2bf53998ea9ccc5', 1, NULL, NULL, NULL, 1798840775482, 1799445575547);
INSERT INTO surefoot.operations VALUES ('01MB9M7WT1JS2NDM63BG3ZER2P', 'notes.import', 'eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'FAILED', NULL, 2, '\x101e47de824df7b2162952b4d0e666c2c0b50926ad7d747a6fa72171f9ccee3921f0222c732df9532d6f5095b4022aa41c0df0997d691def3823279c3e8d87dcaf9168dc4ba7287290d30891d7318fa21c9226e57e9964604212defd5531ba548df2260b24f5297eb2aeefcba7c608d204d6f74c1180f8e0c51eb4fe5f73c9af95e4db934afebd7a67f003592da7f44f29ca395eb1110153fcb6235296a30f9dc71c96fdc5e947f501b987ffba409226410c2064', 1, NULL, NULL, NULL, 1798840775490, 1799445575558);
INSERT INTO surefoot.operations VALUES ('01MB9M7X06Z5NK8DGW3S0QFDY5', 'notes.copy', 'eb3efa108fd5d85783c0e3daaa1af66f', '5be67c7323f27b092dc3b820e37422e8', 'PENDING', '\x970286f2d037ab214e505ef63087601a44213fbe2502b8c437c4b41541c28fa9097272f31706b5a55e2244e913b4b91545cb179fe9d925e097dc1a58a34e88ef4a10ec94904486b3a9293e38a5eae92b301ae3', NULL, NULL, 0, NULL, NULL, 1798840775688, 1798840775688, NULL);
INSERT INTO surefoot.secret VALUES (1, '\x1a8bb206795452d44c48fe52461d9e891af4a76b2096f775801d4f3c6bf5a4c5cd1c9f85613c53fc60dd6992d92f0694b5a19ee9fc8b515cbe3848c47ec774f845d0683430f4f3eb53d67de8', true);
INSERT INTO surefoot.version VALUES (1);
SELECT pg_catalog.setval('public.notes_id_seq', 8, true);
ALTER TABLE ONLY public.notes
    ADD CONSTRAINT notes_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.counters
    ADD CONSTRAINT counters_pkey PRIMARY KEY (name);
ALTER TABLE ONLY surefoot.heartbeats
    ADD CONSTRAINT heartbeats_pkey PRIMARY KEY (owner);
ALTER TABLE ONLY surefoot.idempotency_keys
    ADD CONSTRAINT idempotency_scope UNIQUE (tenant, principal, use_case, key_digest);
ALTER TABLE ONLY surefoot.idempotency_keys REPLICA IDENTITY USING INDEX idempotency_scope;
ALTER TABLE ONLY surefoot.operation_parts
    ADD CONSTRAINT operation_parts_pkey PRIMARY KEY (operation, number);
ALTER TABLE ONLY surefoot.operation_signals
    ADD CONSTRAINT operation_signals_pkey PRIMARY KEY (operation);
ALTER TABLE ONLY surefoot.operations
    ADD CONSTRAINT operations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.secret
    ADD CONSTRAINT secret_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.version
    ADD CONSTRAINT version_pkey PRIMARY KEY (number);
CREATE INDEX counters_expiry ON surefoot.counters USING btree (expires_at);
CREATE INDEX idempotency_expiry ON surefoot.idempotency_keys USING btree (expires_at);
CREATE INDEX operations_due ON surefoot.operations USING btree (due_at) WHERE (due_at IS NOT NULL);
CREATE INDEX operations_expiry ON surefoot.operations USING btree (expires_at) WHERE (expires_at IS NOT NULL);
CREATE INDEX operations_leased ON surefoot.operations USING btree (lease_until) WHERE (lease_until IS NOT NULL);
