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
CREATE TABLE surefoot.aliases (
    kind text NOT NULL,
    name text NOT NULL,
    stored_as text NOT NULL
);
CREATE UNLOGGED TABLE surefoot.counters (
    name text NOT NULL COLLATE pg_catalog."C",
    hits bigint NOT NULL,
    expires_at bigint NOT NULL
)
WITH (fillfactor='70');
CREATE TABLE surefoot.durable_counters (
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
CREATE TABLE surefoot.operation_steps (
    operation text NOT NULL,
    number bigint NOT NULL,
    content bytea NOT NULL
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
    expires_at bigint,
    wake_at bigint,
    awaited_until bigint,
    slot bigint,
    runs bigint DEFAULT 0 NOT NULL,
    begun bigint DEFAULT 0 NOT NULL,
    cancellable bigint DEFAULT 1 NOT NULL,
    cancel bigint DEFAULT 0 NOT NULL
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
INSERT INTO public.notes VALUES (7, 'i');
INSERT INTO public.notes VALUES (8, 'j');
INSERT INTO public.notes VALUES (9, 'g');
INSERT INTO public.notes VALUES (10, 'h');
INSERT INTO public.notes VALUES (11, 'paused');
INSERT INTO surefoot.aliases VALUES ('realm', 'current_user', '');
INSERT INTO surefoot.aliases VALUES ('realm', 'account_user', 'account_user');
INSERT INTO surefoot.aliases VALUES ('route', 'POST /v1/accounts/{}/notes', 'POST /v1/accounts/{id}/notes');
INSERT INTO surefoot.durable_counters VALUES ('{75b9a1bfb7ff460fa5de9a658b3e4986:dd8aa2f08c56513e811e4c4c8c6ea314}:GET /v1/reports:2629746:24324', 2, 1804132436211);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/notes', '\x4924e9fca0e67bfdc36376ed796a97bbd3a0280f99e9d2f1c89c38faca8f3a9a', '\x13543d362830d7771dc1c818c65cd4ec382ddb8b27d115819cbfaa09e5fd249b', 'done', '3f48b2460b5e99a05a8dd90ba9ef837c', NULL, 201, '\xdce9980f72c258bce5483c53353edf18bd3ba27bbbf46c5db40a82df6b65fb95113567c2405f57af64ba73aedf8533bc5641b102fc7045192584884b0905ed8e24985f2b622c94d0c45b9f9c96c9cbc6c45bd136b42abcf9d3e949e237e86eb989affb87140ceb45e6c1a6e964aec798e5b3da80cee8573f42493feb95f73d5cf48607a952a480565c24e1a9433f41f575d0f4dd8e435de73e1a65e70adc06f83566969473c7195d8ab2b8488a169391b33c51244c458042709ca686707d59fba3f95010c3590fe8ac4aad44429276da5206664d411ae18816dc9c067acbc4', NULL, 1798872942777, 1798959342778);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/notes', '\x004e16395075b7f3daef95acfb955982d752ff6873926cd3657ae143fabc0fa9', '\xc56054381e617168dc22fea07eaeead5c0e997ff188e53093e304fdd3459ffbc', 'done', '2f49322abf7081cf5421687d676fac24', NULL, 201, '\xe1d30c2de0625822aa1a75920d947417c9611d28f3383eadcc8f8b55db5256ab9ce4e8fe1e661d6708dbdf66ed639d03e69049a461160033311130f382d6f58fa83f43dc0785ceb63b958ad9c4ff0a1321cb63bc0e9e7a7819511ba24fded2f20f5198dbfda0edeec89cdd8fa6216c0d5a3d5d3c96e8dc5407169830161c429f53370d6a34153a06d256403907b08ceccc9e0c2a208ef63df91c8a8508eb44453fc41e3fa1ebb99b45e5aa6dc0563a8e6fe863e2caaff4beaa5e36380d6a49137659f9d934ef03e16aac4dee5442b914db9be6336b67eeb60001e58a95', NULL, 1798872942787, 1798959342787);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/notes', '\x64080259a0f945db9face2b3de22866d00445bbe81123bae9c5ee66e3e6bedf8', '\xd74c1abe30058a21dd8c86278bc92c67034696557669897cb3afb47399b406fd', 'done', '74136c3a5a510186c5dda702e6da937e', NULL, 201, NULL, 'surefoot-responses/499712/3f84c8efd3bdb0b42f605a59d7389d36', 1798872942798, 1798959342798);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/forms', '\xc04e47e37d6d22a8f94f9e4526dfe9907b3558ceeddfecb432eec792d5e31e0f', '\x975d216ea993168aaf6b6bc2d786d915eda01de9ec991fecee4fe32d1a107529', 'done', 'fc886abe131de4e372faf84f65d358c1', NULL, 201, '\xfe11ca9a86a455d7a4bcebd71bd8a84af787a5ab59d16dacf12eb295f4cdbd663ba4046d8f932e9e5c5253fb2517f80624f89f88e122769fd9f5c3d72380d489df890f32219d25732b0596f4dc2684ba969651f47fce19c2553be51043bd505cd3d0ca8ea7525dca6c7d2b6f3a9b8f4eae1bd17d8e111625c8f1ed267dd18be28a8b9738189cae8e14b7964c4129aab56a4d5f0243bf97cef42b63fed6031d474aef1d6d39902a94d52a757cef02ad6ac3633847f8419d6e84d523', NULL, 1798872942808, 1798959342808);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/forms', '\x75ccaabb665f3d7a0ec8045b8855cbf728868bf7f3e704bba37dc52a48662d3b', '\x2ae5d2b955059b1bd6726f86c85c5ff5e009cf647949f67afacfccb3fa6ebe5c', 'done', '38873c21491beb72c766014e2b51e4ff', NULL, 201, '\x877c599a5ff924d9986488d32d47c8316f2688749b9ee6cbfd5a0a3491d35e7dade4e102fd770c2949b8a49874cdf64ba46dae0c70795355c52be14d3c33ca1ca3ae711bef3aa4a0da68bc57a9fd745fa827ebe6720fe04228ef2ec271dc2fe2f39aff1989bf2656380061651e85c0064cd1d2bd703e275cd765fdf058dc6e69556d4c6bac8a2c78003bef5ea00bf8da67b5dda9015c776daadb8345d87840b62d86171d1fa6c876b035f12d2a06d78a3c038f0b7ccf591a50fda4', NULL, 1798872942816, 1798959342816);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/regrets', '\x83f203062c9054ee87ffbfaae48477beab780f42c28c83e44b22fefc7ae088b9', '\xa9783ccffb8a37586dc16cc54352c2395752b3afd27adc3d8bfdb70881472d88', 'done', '949284174e5dbab8d7a495d7633b3df5', NULL, 409, '\xe4f0bf9e4d384355c8150d0d38473b390a32098155b4e5a83ba7d142eecfbf35cf26a2e451a2fc451e4badf29ba5268770428782d89285b509d669d947d7659a1ee8dab5cdfa0231688ce737a405feace98a1376ce36f243b2e4669b1a4509cc09286cc4bf316974c82cb0db2d429336d8fe2aef9ee721e4253ae881a8b52f612a33273495ad7869177b06ba3239803e4eba0253758e8d54b98875388fe81b2c877ab308903534eb01d9271a35e37c5a216e677d09f4ab724eeafc08af6f', NULL, 1798872942826, 1798959342826);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/mails', '\xb874635a9ef289fa41fba3f907756224a1762eb4b07181e67de4dffe9f0f51ac', '\xc713f2606bd22cc2d96ad914aa7a66be51cf03b51356a73b76fdda22fa7488de', 'unknown', 'be1e598e03ed882974be6f67da11a45c', NULL, NULL, NULL, NULL, 1798872942836, 1798959342836);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/letters', '\x985adf779890587c0064f3f553976329cd8a68a52f1afa969a78388a4510257d', '\x775fea3e7de5deebb7a67e68e64c82611a8cc57c37bcb3d273e9bd5144a14430', 'done', '07e78ecdf345eaaf32192aa20d897b7a', NULL, NULL, NULL, NULL, 1798872942859, 1798959342859);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'e5d906e5df9eb19aa41dca8686fcd511', 'POST /v1/accounts/{id}/notes', '\xa9b9ba489cd2ac24690bf579d7d3d36074e08ebe64415f8422cdca09a25a2211', '\x44d9a426b15de4f1ad51c13323394724bda9c6ad874fc69822642ae7d63045d1', 'done', '1a93989cccb2f025a5b960d84b4005b1', NULL, 201, '\xd693b60720017dcccf9668ae42f879583d2a69753c2c0a3e86f27ed5af15811557ce06e113ce7d727fe575737c7f4f0dc4bbdbabbb60257c3bdc9e95c1c030381d2d80f8a836b4d4a8dae9f16adb1687146e15bc827e09e1bf9dc274fb735d2f5999e6837fcf19f4f8c81255cf73acaa9f9a978bca31e76dc8628fb2aa5b0e60b2e10e137dc2e1d464e62361e9374ae20244c70a95bd392a385203f3e1a6473675eaefc7807f298486ea4060844c13a07ee97280afb066bd2c1ca2', NULL, 1798872942868, 1798959342868);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/copies', '\xfa365b588b2612cf9edf98cec665a0f5a889b6cc46e4025ba2a576a964e8d8b2', '\xfb4b12d3b500267b4d4131932c762b0024ee1fc2873c04e030a582d01339f11c', 'done', 'eb442ab29ab8293f0e912e8826cbce23', NULL, 202, '\x50b8bba90306e5f938428c69fd1ad34ebd8bff90f5e75c4b10fe5f8b4d6e5e9059bea25f4b5ed9c83d9cd53a34f89444041e4f408374db895a42014d4b22826e743124b5f766e574acda2b8d8fdc572894e4e9c506a3ddf2522e67f99087d757a3f4127cd08dbb0bb833ca9963bda216b0fc1791fabab01c0992eee29130c4b162950e88ebc1994094cc300b1e17d70e843b1334d2c8edafe30093de467d8de8e5bf0be3530ac5b055662c900b42ed01946f11bfadaadad2ac68a4b76816ef6659582f225c82c98a95b76ed6b1c7c87952b53f3ba449a3ba20d77dfd66ec4610c09830be04e72a3e689e511e235e3cfb414beb92698ee34d7a6d0690f9f66b64c81f0bc80d716051814f62d5ff8e1901d6df506b5d52ab269a8d4427ee8c90185703870e7f691cc67831d641410130ecfd6048cc4edbd874b4ef203342a8e1e401c913', NULL, 1798872942888, 1798959342888);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/imports', '\xfb7dbae793a7829e776be10743f5f771941f95a686f34301321ee412ace8ac9e', '\x9249e484593622788b3c7908bc8d44aff7c73e3c7a082ce79ecb5e929fbf8ca7', 'done', 'd102a9b0e561160f8bff23532574e9bf', NULL, 202, '\x735539b18da86e6cf6b8f200b90a484a690cb2433d7e95d51faa6fdc1aa195e3d9632c76bf103778092adf5377b10ab55bc9bf8fe474fd9a130f67400418d1143e1f226b4cc5c8a2b7023f0548f84c986edbb6272181a1d9b72fbb2dac302829cda6ed878cdfa768ca5c8a4bcf60dd3de516ff1618a5da2c3d026bf0346668087a0c01c11f3f263c86f085330c00837b1396c26fba65c5270cf4c850b7ca292f2b620910f4e5e0526d7bc5867ec0e8830e869162f166028d1f621dea3b67d6c7eed89d4a53a12b69ab2ae388f9b9b17e9a19051752212e58f01b59fb004504d24a0a7674291fe64bcbcc7a5dd849f2b35b95a0edd59a8e659a34b2db00e12f9274211571867afb163ae17b9c35d98aa2123bc55d23c5401c300cc15f77c63e32536b9215b88be19ad45531a7ff5ae2bed0da5a4935640e66ce72d9d915967607d03b29', NULL, 1798872942897, 1798959342897);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/reminders', '\xde459d06161727bcadcf2bf5a4ab2924f2f544c19a26eae61d70b437e25abb8f', '\x34ff6807e079cfeb0e21cf6b2d3a1fddc76a8d9013602513084240a076674193', 'done', '32d1d898b32cf0f963c46701f3fdeb22', NULL, 202, '\x697e5537b1335a6619a01d010f5f94be03197285b6cdb5139998480d967fd6e418ef805d6314755d1e7af9c807141fbdc19c2b7896e378a1911a172548a6d3673da41ce2921569abbe22c7d4c396855f40df79a00867e2f19d94bae4f24fddbfedea1842ccbc319c22455cc561b8c8ad786faf61ced38f3b955ca831cc1bb4a74fcf7ac2e8c88a1be5a2addaa47980c9916a299f7f60ffee25c62bfb968764ac10961753ef07cf5efafd7f1f2dc4ae80fff19ef932bac8c1ecc0def67be3a363282cc12aadd407fdbf1b9016fd089fde4628c8d2d4852694075e453c63d4b23d2c12a888e613542e7c41f4cc3b5aa5ff292ba52c9faaaedcd5c0bb73c0f0469c89dbfe8194be2ad0e040849be569062fea8d46734f202923405e93acb9104f2813421bd8c1036e2833f8bfbdaabcbbc26cc47a59789931cf79fa845035712695e16d1d', NULL, 1798872943148, 1798959343148);
INSERT INTO surefoot.idempotency_keys VALUES ('75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'POST /v1/copies', '\x93a7f35db7a419830b3974512872cb7f7db4bb719f54ac46bf4426845c0e4adc', '\xfd301e6524108191b5235d182349898cb9ca7c0cfc8d866f35d732146af60cd8', 'done', 'a2c8a600593ae4cf35407a8bb246af6f', NULL, 202, '\x84fa3ba98a082dbb5f24090c2fed4c6a2314b3383bd7b386fe5b6915e36d0ce96451b1f4e6ce3898a245176b7eb8626841fcaa7964ef701872897cf9fc5c3222f7504beec568ebd5832872a4edb7eb045bf34c49ed99dc58d55236ba29c9f4f64188321934f98d7a6d394613a7a5d780fd332c58839680a5f43a753f914f42a35b44c0d9abd6dbf701c8c1879674a3b4d4a55b7e4ac8800987b2db9a9b5fa45303fa9cde47e7b93eb2fdb162f6fb79461428f63037671e6a2fd61302ff301c0e341fa289c84d8281be44a589ee0b91e8c2333d2f475325cb2cdc2eb5917a0b319df0f3ede284ea0116efe3bca0128107e7e68250573560f905082ab8de89fd18b5b72df05b5dc0b0b3d4a89f3ee6faa50a2cfc45d6d2e004f3cfa4429c17316b738db303f0a3f5e296c70ef1be9173708a0baef99a010a76b30a65ac1fb9a0c2da69a6', NULL, 1798872943625, 1798959343625);
INSERT INTO surefoot.operation_parts VALUES ('01MBAJXJ9FVNXEVN6RPY3STJFN', 0, '\x5a5eaff512bd2e1a41f98e060a3a676479074b49fe8e3a3bc2f76ae8ceeec226a5e8d0b46f6dfd27e17395cd8a10d954b11597bf1e41ca898596dafd5f5ecaee874f312d30402385b0a090e47e1ee40dc04865');
INSERT INTO surefoot.operation_parts VALUES ('01MBAJXJ93YEK5DTM2QR574SKT', 0, '\x959f8eef1cb08316902439852fc843c9feb388f9b5c32eb4235cfa788360c902ce0537da0e');
INSERT INTO surefoot.operation_parts VALUES ('01MBAJXJ9FVNXEVN6RPY3STJFN', 1, '\xbe435184a5a3850204eea60419231a65f784cc666b9355c262c6adbe9ecd25da5b83a5bb9804d6deb1327d048600f01a65501719a191c782bd447813701c2b320e7aeab95395f15ef77a500207ad7154d61a7dc9cffd89c27cae3d621e89605efc75fd16e15716845b1940248268801649aaa17c29ad79aee4969b64e6efb507e5ba0756bf1f3b73651a81c3171a4fe2912bea11032c4d1fa646f45c21910dc783f01fb82098bd833b0b1531ae22a80a');
INSERT INTO surefoot.operation_steps VALUES ('01MBAJXJH6K7KJDY8QTREN2JKH', 0, '\x363f4fd06eba21bb005ec0c85811a9dabd0dfd0145b02a070d94d1cd18b957681a6ef6de48b5828a527d321f54d8f256fbbaf39690475cf7ce6fa674d53b84a5dd7ec67547bde8b40ce0bad2349d31fb63cc9c2cd79bccf4fe6992afdaeaabc4a6d03d9dc398c885447257e8bf3cc869bce6978fb1b60b4fa5329bc33b5ff344314efdc106ee9010460a5025ef94549e59d074e0a27d6b73f7933bfad66c8b2db18f2332fa26b1c31c88507ddc57a512eb3872b14075c30264ad9dac1cbf0bb70374e21d0cb522f11359d323b1fd6455dc9b00fad70dfe4164c5a0217bb446e0bff8744501');
INSERT INTO surefoot.operations VALUES ('01MBAJXJ93YEK5DTM2QR574SKT', '+notes.copy', '75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'SUCCEEDED', NULL, NULL, '\x57e82456af20446cf157f49d60bdf826f2c71ecea13c29dffe729e494f76f96dd805dff6ed12ddf111f8662de063d44fe8012d1ddda2f7c59b25992bd536e94ebc57abafa2d57e4875e085cb7d742f7aa1b3829ae916761ce91f576b8a952b8de4c022db902ee5499ea91c7711e6fb361a8cc497ae01dbc6646a662258aacc212bd2b94c9a65c088112efaa254e99c73732bd639dd85477d51bb14310e5ff73bb7a0d029af42ed60189080049211d8bc50b7c57a8e10fba51717cd621283903231957ff07a6997f3be7ecb4f1e9a4993d7bcc13af61031a212430a24fb694d2338', 0, NULL, NULL, NULL, 1798872942885, 1799477743096, NULL, NULL, NULL, 1, 1, 1, 0);
INSERT INTO surefoot.operations VALUES ('01MBAJXJ9FVNXEVN6RPY3STJFN', '+notes.import', '75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'FAILED', NULL, 2, '\x5d99adfb7a0ebd466a5e5ea8afc045a852a0bb9d996207f25ae03cfb159653ac51386175bbaf95b6c45fd102904e555c6e47d35898dc6c61abf9b5fe6ded9f91d8c00c4a2baab0aeb1eca0ea7d21c5d446db78591849df624a8cb5833e2beec0b49d233757f179f595b2809c5195b998732f815721d86f20fd1d78d98bf1f79d955a0f6732df48d5417212194b4ac117ea2c6e9c0f38a6ac86bb9503d214fdf1c5fdf228ed39ee48d92292d2ab08d942fe18b766939f5802415bbc3d0a3de1d0089f95d033ebe9690c9a6892b002d8ee5d67be2328aad84062d9bb18d137f46d3e67a1', 0, NULL, NULL, NULL, 1798872942896, 1799477743106, NULL, NULL, NULL, 1, 1, 1, 0);
INSERT INTO surefoot.operations VALUES ('01MBAJXJH6K7KJDY8QTREN2JKH', '+notes.remind', '75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'PENDING', '\xdfc7dcdc1cd941e9ef12c24a0433bad1633e925fb33ecfddf71f8c4526b9871b9e2d430e1297b01c289af48b9abc4a15e0afe8e58a39033ff1497dc2f63ac79521b0c50988fcf73b27cab47c91e1b00639ae', NULL, NULL, 0, NULL, NULL, NULL, 1798872943143, 4611686018427387904, 1798876543184, NULL, NULL, 0, 1, 1, 0);
INSERT INTO surefoot.operations VALUES ('01MBAJXK03H2WDNMXN5TCHKTX5', '+notes.copy', '75b9a1bfb7ff460fa5de9a658b3e4986', 'dd8aa2f08c56513e811e4c4c8c6ea314', 'PENDING', '\xc1c40457b31a2fd93529cc5322fe7be7f14849c47fc67ea10ffbbd7f12b3f93f9d38b8405880e4ae26a68412c01e64cf9514c450ea07195da3e64654d429d9227d23b57e4b470e3044e747aeb8366e6f4ad5b4', NULL, NULL, 0, NULL, NULL, 1798872943623, 1798872943623, 4611686018427387904, NULL, NULL, NULL, 0, 0, 1, 0);
INSERT INTO surefoot.secret VALUES (1, '\x327b643f96bac982964c49502a8c1f62bedd6a1077607c850fcd985a8869f93a6f0cd6501c61904dedd510388155133d9ba9671dc47baa272e2378ca0b63633e567fc54ee3ce95f7ef23d16b01', true);
INSERT INTO surefoot.version VALUES (1);
INSERT INTO surefoot.version VALUES (2);
SELECT pg_catalog.setval('public.notes_id_seq', 11, true);
ALTER TABLE ONLY public.notes
    ADD CONSTRAINT notes_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.aliases
    ADD CONSTRAINT aliases_pkey PRIMARY KEY (kind, name);
ALTER TABLE ONLY surefoot.counters
    ADD CONSTRAINT counters_pkey PRIMARY KEY (name);
ALTER TABLE ONLY surefoot.durable_counters
    ADD CONSTRAINT durable_counters_pkey PRIMARY KEY (name);
ALTER TABLE ONLY surefoot.heartbeats
    ADD CONSTRAINT heartbeats_pkey PRIMARY KEY (owner);
ALTER TABLE ONLY surefoot.idempotency_keys
    ADD CONSTRAINT idempotency_scope UNIQUE (tenant, principal, use_case, key_digest);
ALTER TABLE ONLY surefoot.idempotency_keys REPLICA IDENTITY USING INDEX idempotency_scope;
ALTER TABLE ONLY surefoot.operation_parts
    ADD CONSTRAINT operation_parts_pkey PRIMARY KEY (operation, number);
ALTER TABLE ONLY surefoot.operation_signals
    ADD CONSTRAINT operation_signals_pkey PRIMARY KEY (operation);
ALTER TABLE ONLY surefoot.operation_steps
    ADD CONSTRAINT operation_steps_pkey PRIMARY KEY (operation, number);
ALTER TABLE ONLY surefoot.operations
    ADD CONSTRAINT operations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.secret
    ADD CONSTRAINT secret_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.version
    ADD CONSTRAINT version_pkey PRIMARY KEY (number);
CREATE INDEX counters_expiry ON surefoot.counters USING btree (expires_at);
CREATE INDEX durable_counters_expiry ON surefoot.durable_counters USING btree (expires_at);
CREATE INDEX idempotency_expiry ON surefoot.idempotency_keys USING btree (expires_at);
CREATE INDEX idempotency_unanswered ON surefoot.idempotency_keys USING btree (created_at) WHERE (status IS NULL);
CREATE INDEX operations_asleep ON surefoot.operations USING btree (wake_at) WHERE (wake_at IS NOT NULL);
CREATE INDEX operations_awaited ON surefoot.operations USING btree (awaited_until) WHERE ((awaited_until IS NOT NULL) AND (status = 'PENDING'::text));
CREATE INDEX operations_due ON surefoot.operations USING btree (due_at) WHERE (due_at IS NOT NULL);
CREATE INDEX operations_expiry ON surefoot.operations USING btree (expires_at) WHERE (expires_at IS NOT NULL);
CREATE INDEX operations_leased ON surefoot.operations USING btree (lease_until) WHERE (lease_until IS NOT NULL);
CREATE UNIQUE INDEX operations_slots ON surefoot.operations USING btree (name, slot) WHERE ((slot IS NOT NULL) AND (status = 'RUNNING'::text));
CREATE INDEX operations_turns ON surefoot.operations USING btree (ltrim(name, '+'::text), ((tenant || principal)), due_at) WHERE ((status = 'PENDING'::text) AND (wake_at IS NULL));
CREATE INDEX operations_unknown ON surefoot.operations USING btree (created_at) WHERE ((status = 'FAILED'::text) AND (input IS NOT NULL));
